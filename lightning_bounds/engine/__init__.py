"""One monitor's part in a run: phases, schedule, ranks and failures."""
