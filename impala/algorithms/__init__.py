"""The algorithms. Each is a loss, in a file of its own and a line of `registry.py`."""
