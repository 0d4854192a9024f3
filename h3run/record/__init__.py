"""What is written beside a video, and how it is checked. Imports no torch."""
