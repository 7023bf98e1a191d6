"""Readers of model formats, and tables from their operators to layer descriptors."""
