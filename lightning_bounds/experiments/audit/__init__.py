"""Measures saved checkpoints with the monitors, without training."""
