"""Python's objects under capture: guarded reads, recorded writes, and their protocols."""
