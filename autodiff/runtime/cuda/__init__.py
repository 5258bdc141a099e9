"""Running Triton kernels: from a graph to a variant, to a plan, to launches and CUDA graphs."""
