"""A video's files: their names, whose they are, and publishing them whole or not at all."""
