"""A trained agent on its own: loading it, acting with it from Python, and exporting it."""
