"""What keeps requests going when an engine fails: state machines with no I/O, and an injected clock."""
