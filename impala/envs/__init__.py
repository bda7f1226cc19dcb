"""Envs of every kind, behind one interface. Start with `factory.py`."""
