"""Passes: each changes a graph in place, and knows nothing of capture or execution."""
