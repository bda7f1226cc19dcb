"""`impala check`: tries an env and a model before a long run."""
