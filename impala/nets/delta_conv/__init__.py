"""Convolutions that are computed only where the picture has changed since the step before.

Most of a game's screen stands still, and a convolution of the same pixels gives the same numbers. The result is that of
the plain layers, gradients included; only the order of the sums differs. It is for a CPU: a GPU does the whole picture
faster than it could find what to skip.

A layer's outputs are rows of a table, one for each *place* in an image. The first table holds runs of four pixels.
"""
