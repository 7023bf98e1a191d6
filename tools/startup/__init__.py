"""`armlet exec` puts this folder on PYTHONPATH, so that every Python that a program starts finds the hook in it."""
