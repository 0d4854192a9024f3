"""The model in memory: its tensors, LoRAs, layers, kernels and placement, and the processes that run it."""
