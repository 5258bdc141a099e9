"""Random float64 tensors, for tests that compare closely."""

import torch


def leaf(*sizes, dtype=torch.float64):
    return torch.randn(sizes, dtype=dtype, requires_grad=True)


def data(*sizes, dtype=torch.float64):
    return torch.randn(sizes, dtype=dtype)
