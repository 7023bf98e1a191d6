"""Binding plans to memory, and running them."""
