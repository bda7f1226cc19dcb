"""The settings of a run: their types and defaults, and how they are read and written."""
