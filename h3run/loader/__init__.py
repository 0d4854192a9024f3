"""Find the weights, check them against the pin, and place the patched model in memory."""
