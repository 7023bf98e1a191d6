"""The neon backend: vector kernels, compiled by numba and LLVM for the exact core."""

from armlet.backends.neon.backend import NeonBackend

__all__ = ["NeonBackend"]
