"""How a training step calls its model, and fixed samples of the data to repeat that call on."""
