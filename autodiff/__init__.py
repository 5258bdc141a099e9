"""A reverse-mode autodiff compiler for PyTorch."""
