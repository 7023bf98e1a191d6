"""The kernels. Each is a frozen dataclass of what it is specialised on, which builds a numba function."""
