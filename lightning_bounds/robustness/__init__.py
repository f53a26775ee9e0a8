"""Measured counterparts of the bounds, and the error under attack."""
