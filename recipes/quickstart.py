"""Train a small network on scikit-learn's digits with BoundsMonitor. It downloads nothing and takes seconds."""

from common.options import Count, Run, main
from train import train


def quickstart(run: Run, epochs: Count = 30) -> None:
    """How long to train.

    Args:
        epochs: Passes over the training data.
    """
    train(run, dataset="digits", model="mlp", epochs=epochs, batch_size=32)


if __name__ == "__main__":
    main(quickstart)
