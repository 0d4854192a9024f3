"""Builds the `mini` model. docs/mini.md says how to run it."""
