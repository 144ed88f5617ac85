"""What the tests and benchmarks share: references, problems and the launcher of ranks."""
