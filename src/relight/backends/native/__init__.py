"""Our own CPU kernels (csrc/). A forward pass is recorded once and replayed in one call."""
