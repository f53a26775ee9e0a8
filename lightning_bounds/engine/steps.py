"""Looking into the user's own steps, and running the model as a validation step would."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Trainer

from lightning_bounds.engine import trainer_access
from lightning_bounds.isolation.model import untouched
from lightning_bounds.isolation.patches import replaced


@contextmanager
def evaluating(trainer: Trainer) -> Iterator[None]:
    """The conditions of a validation step, leaving no trace."""
    with (
        untouched(trainer.lightning_module),
        trainer_access.as_validation(trainer),
        trainer.precision_plugin.forward_context(),
    ):
        yield


def without_logging(trainer: Trainer) -> AbstractContextManager[None]:
    """A `forward` that logs must not log the monitor's own passes."""
    return replaced(trainer.lightning_module, "log", lambda *_, **__: None)


class WrappedStep:
    """Runs the strategy's next step inside some contexts. Unlike pairs of hooks, several of these nest properly."""

    def __init__(
        self,
        trainer: Trainer,
        step_name: str,
        *contexts: Callable[[], AbstractContextManager[Any]],
        on_return: Callable[[Any], None] = lambda _: None,
    ) -> None:
        self.has_returned = False
        self._patch = ExitStack()
        step = getattr(trainer.strategy, step_name)

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            self.cancel()
            with ExitStack() as stack:
                for context in contexts:
                    stack.enter_context(context())
                result = step(*args, **kwargs)
            self.has_returned = True
            on_return(result)
            return result

        self._patch.enter_context(replaced(trainer.strategy, step_name, wrapped))

    def cancel(self) -> None:
        self._patch.close()
