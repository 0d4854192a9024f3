"""The camera's motion in a video, and whether it is what was asked. Imports no torch."""
