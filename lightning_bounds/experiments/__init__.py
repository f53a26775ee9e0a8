"""Experiments that train many runs: the supersample runner, its records and its results."""
