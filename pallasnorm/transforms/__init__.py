"""Internal: what makes any kernel behave under `grad`, `vmap` and sharding, written once."""
