"""From settings to a config, and from a config to parts."""
