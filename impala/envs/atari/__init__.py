"""Atari games on ale-py."""
