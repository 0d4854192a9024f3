"""Reading, joining and writing video and sound."""
