"""Pruning by path magnitude."""
