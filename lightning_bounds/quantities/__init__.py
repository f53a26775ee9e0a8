"""What the callbacks measure: one file or folder for each quantity."""
