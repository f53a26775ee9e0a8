"""Bounds around examples: intervals, linear relaxations and splitting."""
