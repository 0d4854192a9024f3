"""Readers of other tools' timelines."""
