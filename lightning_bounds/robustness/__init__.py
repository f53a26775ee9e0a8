"""Measured counterparts of the bounds."""
