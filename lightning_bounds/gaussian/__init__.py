"""Pseudo-iid initialisers, the edge of chaos, and the Gaussian process that wide networks converge to."""
