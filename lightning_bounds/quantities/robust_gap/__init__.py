"""The gap under attack."""
