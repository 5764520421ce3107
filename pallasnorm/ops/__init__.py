"""Internal: the public functions. They check arguments and choose the kernels or the reference."""
