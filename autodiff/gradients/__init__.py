"""Differentiation: formulas, the reverse sweep, and the split into f and df."""
