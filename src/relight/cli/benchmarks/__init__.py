"""The flags of each benchmark of `relight bench`. Each is one module with `add_arguments` and `run`."""
