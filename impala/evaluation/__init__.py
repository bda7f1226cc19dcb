"""Scoring and filming frozen weights."""
