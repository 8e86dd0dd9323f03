"""Plain PyTorch on any device, written to be obviously right. Tests use it as the oracle for the others."""
