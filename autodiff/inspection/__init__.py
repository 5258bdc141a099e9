"""Showing what the compiler did."""
