"""Starts processes and looks after them."""
