"""Benchmarks of jaxem beside its peers. Run `python -m bench`."""
