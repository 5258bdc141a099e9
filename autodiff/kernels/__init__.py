"""Generated kernels: one description, and an emitter for each device."""
