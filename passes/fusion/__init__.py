"""Which nodes share a kernel, on any device."""
