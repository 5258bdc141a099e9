"""Finds a function's source, and rewrites it to call capture's hooks."""
