"""Compares settings over seeds and envs, by the methods of Agarwal et al. 2021 (arXiv:2108.13264)."""
