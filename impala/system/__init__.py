"""Plumbing that has nothing to do with RL: processes, signals, the machine's limits, and text from users."""
