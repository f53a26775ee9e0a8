"""How a step calls its model, learnt by observing one of the user's own steps."""
