"""What does one measurement of BoundsMonitor() cost apart from arithmetic?

The networks are so narrow, and the data so few, that only the host's work counts, as on a fast accelerator. The time is
CPU time inside the monitor's hooks, per epoch after the second. A baseline runs in another process, and the two take
turns epoch by epoch, so that both meet the machine in the same state.
"""

import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import VisionTransformer, resnet

from common import models
from common.options import Count, Run, main
from lightning_bounds import BoundsMonitor

Name = Literal["resnet18", "resnet50", "vit"]
WIDTH, CLASSES, EXAMPLES = 2, 10, 32
WAITING = "Waiting for a turn."


def narrow(name: Name) -> nn.Module:
    """The usual architecture with 2 to 16 channels, or a transformer of width 8 with six blocks."""
    if name == "vit":
        model = VisionTransformer(32, 16, num_layers=6, num_heads=2, hidden_dim=8, mlp_dim=16, num_classes=CLASSES)
        nn.init.normal_(model.heads.head.weight)
        return model  # type: ignore[no-any-return]
    block, depths = (resnet.BasicBlock, (2, 2, 2, 2)) if name == "resnet18" else (resnet.Bottleneck, (3, 4, 6, 3))
    layers: list[nn.Module] = [nn.Conv2d(3, WIDTH, 7, 2, 3, bias=False), nn.BatchNorm2d(WIDTH), nn.ReLU()]
    layers.append(nn.MaxPool2d(3, 2, 1))
    channels = WIDTH
    for stage, depth in enumerate(depths):
        for index in range(depth):
            stride, outputs = 2 if stage and not index else 1, block.expansion * WIDTH << stage
            shortcut = nn.Sequential(nn.Conv2d(channels, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))
            layers.append(block(channels, WIDTH << stage, stride, shortcut if channels != outputs else None))
            channels = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES))


def milliseconds(
    name: Name, epochs: int, *, holds_table: bool = False, before_epoch: Callable[[], Any] = lambda: None
) -> float:
    """The median cost of a measurement. With `holds_table`, the module also holds 200,000 rows of Python objects."""
    torch.manual_seed(0)
    monitor, spent = BoundsMonitor(summary=False), defaultdict[int, float](float)

    def timed(hook: Any, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        start = time.process_time()
        hook(trainer, *args, **kwargs)
        spent[trainer.current_epoch] += time.process_time() - start

    for hook in (hook for hook in vars(Callback) if hook.startswith(("on_train_", "on_validation_"))):
        setattr(monitor, hook, partial(timed, getattr(monitor, hook)))
    module = models.Classifier(narrow(name))
    vars(module)["table"] = {row: [row, str(row)] for row in range(200_000 * holds_table)}
    splits = (TensorDataset(torch.randn(EXAMPLES, 3, 32, 32), torch.arange(EXAMPLES) % CLASSES) for _ in range(2))
    off = "logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"
    quiet: dict[str, Any] = dict.fromkeys(off, False)
    turns = LambdaCallback(on_train_epoch_start=lambda *_: before_epoch())
    trainer = Trainer(max_epochs=2 + epochs, devices=1, callbacks=[turns, monitor], **quiet)
    train, validation = (DataLoader(split, EXAMPLES) for split in splits)
    trainer.fit(module, train, validation)
    return 1000 * statistics.median(spent[epoch] for epoch in range(2, 2 + epochs))


def in_turns_with(checkout: Path, name: Name, epochs: int) -> tuple[float, float]:
    """The timing here, and in a process that imports the package from `checkout`."""
    timing = f"b.milliseconds({name!r}, {epochs}, before_epoch=lambda: input('{WAITING}\\n'))"
    command = [sys.executable, "-c", f"import {Path(__file__).stem} as b; print({timing})"]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, (checkout.resolve(), Path(__file__).resolve().parent))),
    }
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=environment, cwd=checkout, stdin=pipe, stdout=pipe, text=True) as other:

        def last_line() -> str:
            """Of what the other process prints until it waits or ends."""
            assert other.stdout is not None
            line = ""
            for line in other.stdout:
                if WAITING in line:
                    break
            return line

        def let_it_run() -> None:
            print(file=other.stdin, flush=True)
            lines.append(last_line())

        lines = [last_line()]
        return milliseconds(name, epochs, before_epoch=let_it_run), float(lines[-1])


def benchmark(
    run: Run, networks: tuple[Name, ...] = get_args(Name), epochs: Count = 10, baseline: Path | None = None
) -> None:
    """What to time.

    Args:
        networks: The models.
        epochs: Timed measurements of each.
        baseline: Another checkout of this repository to time beside this one.
    """
    rows = []
    for name in run.track(networks, "Timing"):
        own, holding = (milliseconds(name, epochs, holds_table=holds) for holds in (False, True))
        rows.append({"model": name, "measurement (ms)": own, "with a large table, ratio": holding / own})
        if baseline:
            own, other = in_turns_with(baseline, name, epochs)
            rows[-1] |= {
                "measurement (ms)": own,
                "baseline (ms)": other,
                "share of the baseline (%)": 100 * own / other,
            }
    run.report("fixed_cost", rows)


if __name__ == "__main__":
    main(benchmark)
