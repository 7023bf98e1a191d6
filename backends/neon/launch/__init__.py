"""Running a compiled program: its tables, the threads, and the way in from Python."""
