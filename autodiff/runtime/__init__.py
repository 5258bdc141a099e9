"""Running graphs, and joining them to torch's autograd."""
