"""The vocabulary that kernels are written in.

A kernel is a numba function: its loop nest calls `@staged` functions, which run once, at compile time, and emit vector
instructions through these values. Python loops inside them unroll, and a Python list of values is a register tile.
"""
