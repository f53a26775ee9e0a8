"""Results in, names and tables out. Nothing here sees a model."""
