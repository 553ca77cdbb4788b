"""The benchmarks, their peers and the GPU check."""
