"""Loops in many styles. Each takes a sequence and a weight."""
