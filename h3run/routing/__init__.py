"""The attention patch: its route table, the row layout, the attention that obeys it, and the probe that proves it."""
