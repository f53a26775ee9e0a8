"""The real MLflow and W&B, cut off from the network, and readers of what they have stored."""

import json
import os
import socket
import struct
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers.harness import Classifier

# Both libraries read these when they are imported and when the process exits, so they stay set.
OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
    "WANDB_CONSOLE": "off",
}
# The system monitor would ask a cloud's metadata service about the machine.
_NO_MONITOR = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}
_BLOCK = 32768


def offline(library):
    os.environ.update(OFFLINE)
    return pytest.importorskip(library)


def mlflow_logger(folder, store="files", **options):
    offline("mlflow")
    if store == "sqlite":
        pytest.importorskip("alembic")
        return MLFlowLogger(tracking_uri=f"sqlite:///{folder}/mlflow.db", **options)
    return MLFlowLogger(tracking_uri=(folder / "mlruns").as_uri(), **options)


def mlflow_curves(logger):
    """The pairs (step, value) by key."""
    client, run = logger.experiment, logger.run_id
    keys = client.get_run(run).data.metrics
    return {key: sorted((point.step, point.value) for point in client.get_metric_history(run, key)) for key in keys}


def mlflow_artifacts(logger):
    """The files' bytes by path."""
    Path(target := f"artifacts of {logger.run_id}").mkdir(exist_ok=True)
    folder = Path(logger.experiment.download_artifacts(logger.run_id, "", target))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@contextmanager
def wandb_logger(folder, **options):
    """Leaving the context finishes the run, and ends W&B's process."""
    wandb = offline("wandb")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"W&B looked up {host}."))
        for name in ("DATA", "CACHE", "CONFIG"):
            patch.setenv(f"WANDB_{name}_DIR", str(folder / f"wandb {name}"))
        settings = wandb.Settings(mode="offline", disable_git=True, x_save_requirements=False, **_NO_MONITOR)
        try:
            yield WandbLogger(save_dir=folder, settings=settings, **options)
        finally:
            wandb.finish()
            wandb.teardown()
            wandb.tensorboard.unpatch()


def _records(log):
    """`wandb sync` uploads this file, which is in LevelDB's log format after a header of 7 bytes."""
    position, record = 7, b""
    while position + 7 <= len(log):
        if (left := -position % _BLOCK) in range(1, 7):
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", log, position)
        record += log[position + 7 : (position := position + 7 + length)]
        if kind in (1, 4):  # A whole record, or its last part.
            yield record
            record = b""


def wandb_rows(logger):
    """The finished run's rows. A medium stands there as its file's bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    files = Path(logger.experiment.dir)
    (log,) = files.parent.glob("*.wandb")
    rows = []
    for record in map(Record.FromString, _records(log.read_bytes())):
        row = {}
        for item in record.history.item:
            key, *field = item.nested_key or [item.key]
            if not field:
                row[key] = json.loads(item.value_json)
            elif field == ["path"]:
                row[key] = (files / json.loads(item.value_json)).read_bytes()
        rows += [row] * bool(row)
    return rows


def fit_arguments_with_pictures():
    """A module and its loaders. Three images are in both splits, so there is a finding with pictures."""
    generator = torch.Generator().manual_seed(0)
    images, labels = torch.randn(70, 3, 8, 8, generator=generator), torch.arange(70) % 3
    splits = (TensorDataset(images[part], labels[part]) for part in (slice(40), slice(37, None)))
    return Classifier(nn.Sequential(nn.Flatten(), nn.Linear(192, 3))), [DataLoader(split, 20) for split in splits]
