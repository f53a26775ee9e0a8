"""Capture a model's operations, and say which layer feeds which. The only code that knows how tracing works."""
