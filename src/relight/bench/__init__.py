"""Benchmarks that users can run. They use relight from outside, as any client does."""
