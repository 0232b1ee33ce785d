"""Benchmarks of raytrain beside its peers. Run one with `python -m benchmarks.<name>`."""
