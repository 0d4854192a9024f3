"""Find the weights, and check them against the pin. Imports no torch."""
