"""From a plan to a video: one pass, the store of passes, chains and batches."""
