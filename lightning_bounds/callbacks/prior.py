"""Keeps `snapshot_prior` importable under the path that programs and configuration files name."""

from lightning_bounds.quantities.pac_bayes.prior import snapshot_prior

__all__ = ["snapshot_prior"]
