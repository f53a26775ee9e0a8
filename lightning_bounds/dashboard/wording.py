"""Small pieces of the sentences that users read."""

from collections.abc import Sequence

AUGMENTED = (
    "The training examples are augmented, so the training error is too high and the gap reads low. Pass the same "
    "examples without augmentation as `train_loader=`."
)


def listed(names: Sequence[str], limit: int = 5) -> str:
    """
    >>> listed(["a", "b", "c"], limit=2)
    'a, b and 1 more'
    """
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
