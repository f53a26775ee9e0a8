"""The loss of each single example, for a step without classes."""

from dataclasses import dataclass

from lightning_bounds.graph.nodes import Node, ancestors


@dataclass(frozen=True)
class ExampleLoss:
    """Recorded computations from a `batch`, of which `losses` gives one number per example.

    Their mean or their sum is the step's own value. `is_declared` says that the step returned that value or logged it
    as a loss. `compared` are the predictions and the targets, if the loss is about their difference.
    """

    batch: Node
    losses: Node
    name: str
    is_declared: bool
    compared: tuple[Node, Node] | None

    @property
    def outline(self) -> list[str]:
        return [node.name for node in ancestors([self.losses])]

    @property
    def summary(self) -> str:
        return f"The step is read as a regression, and the gap is in {self.name}, per example."
