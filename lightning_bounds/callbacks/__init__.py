"""The Lightning callbacks, and the small objects that they are made of."""
