"""A monitor's history, and what it sends to the terminal and to each logger."""
