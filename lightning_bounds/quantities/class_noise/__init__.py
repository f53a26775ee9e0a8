"""How much noise a gradient gets from the examples of chosen classes."""
