"""The model in memory: its tensors, LoRAs, layers, kernels and placement."""
