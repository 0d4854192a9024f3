"""This process's place among those that torchrun or accelerate started. Imports no torch."""

import os


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def is_lead_process() -> bool:
    """One process speaks for all."""
    return process_count() == 1 or os.environ.get("RANK") == "0"
