"""Loops and branches: running their bodies on trial, and merging what they change."""
