"""What `ErrorBoundMonitor` measures, and what it has to know about the run for that."""
