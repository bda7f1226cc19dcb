"""A run in progress: its state, when it ends, and its summary."""
