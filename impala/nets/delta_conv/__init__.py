"""Delta convolution: convolutions that are computed only where the picture has changed since the step before.

Most of a game's screen stands still, and a convolution of the same pixels gives the same numbers. The result is that of
the plain layers, gradients included, and only the order of the sums differs. It is for a CPU, because a GPU convolves
the whole picture faster than it could find what to skip.

A layer's outputs are kept as the rows of a *table*, one for each *place* in an image. The first table is the input,
and each of its rows is a *run* of four neighbouring pixels.
"""
