"""Bounds on the true error of the weights as they are, from held-out examples."""
