"""The gap in the step's own loss, for steps without classes."""
