"""The C extension: Atari's preprocessing, and convolutions that compute only what has changed since the last step.

It is optional. Where it could not be compiled, NumPy and torch's plain layers do the same work more slowly.
"""

try:
    from impala.native import _kernels as kernels
except ImportError:
    IS_BUILT = False
else:
    IS_BUILT = True

__all__ = ["IS_BUILT", "kernels"]
