"""The processes that share a run, and the calls between them."""
