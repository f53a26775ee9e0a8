"""A captured graph as exact primitive steps, and the interpreter that runs them."""

import lightning_bounds.program.rules  # noqa: F401  (registers the rules)
