"""The algorithms. Each is a loss in a file of its own, and has a line in `registry.py`."""
