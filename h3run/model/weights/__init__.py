"""Tensors from every kind of weight file, and LoRAs."""
