"""Did a video follow its timeline? Optical flow, verdicts, paired runs and their report."""
