"""Back ends: each owns its weight and KV layouts, and runs a model through `Ops`."""
