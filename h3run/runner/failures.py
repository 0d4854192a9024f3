"""A failure in words that say what to do."""

import torch

from h3run.errors import H3RunError, is_disk_full


def explain_failure(error: Exception) -> str:
    again = "then give the same command again: finished passes are kept"
    if isinstance(error, H3RunError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return f"out of GPU memory. Stop other programs on the card or lower `resident_blocks`, {again}"
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return f"out of RAM. Free some, {again}"
    if is_disk_full(error):
        return f"the disk is full. Free some space, {again}"
    return f"{type(error).__name__}: {error}"
