"""Keeps `MonitorWarning` importable under the path that warning filters name."""

from lightning_bounds.errors import MonitorWarning

__all__ = ["MonitorWarning"]
