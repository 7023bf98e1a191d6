"""From kernels to cached object code."""
