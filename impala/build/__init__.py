"""Turns what a user asked for into a checked config, and a config into the parts of a run."""
