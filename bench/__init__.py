"""Benchmarks and checks for gpullm's developers. They are not part of the installed package."""
