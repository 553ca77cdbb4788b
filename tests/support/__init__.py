"""What the tests and `perf` share."""
