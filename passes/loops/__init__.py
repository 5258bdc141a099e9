"""Rewrites across the steps of a loop, one to a file."""
