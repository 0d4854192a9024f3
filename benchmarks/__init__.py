"""Every timing. Run one with `python -m benchmarks.NAME`."""
