"""Puts the parts together: from settings to a config, and from a config to an actor or a learner."""
