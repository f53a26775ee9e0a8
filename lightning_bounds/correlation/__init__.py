"""Correlation between the weights of adjacent layers, and within a layer."""
