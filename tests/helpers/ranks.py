"""What the tests on two processes share."""

from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers.harness import (
    Classifier,
    blobs,
    loaders,
)

# Both sizes are odd, so the sampler pads. The last class has one validation example, which only one rank sees.
TRAIN, VAL = blobs(91, 1), blobs(33, 2, classes=2)
VAL.tensors[1][5] = 2
TWO_RANKS = {"accelerator": "cpu", "devices": 2}


class Sharded(Classifier):
    def configure_model(self):
        for part in (self.net[0], self.net[-1], self.net):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def whole_state(module):
    return {
        name: t.full_tensor() if hasattr(t, "full_tensor") else t.clone() for name, t in module.net.state_dict().items()
    }


class OwnShards(Classifier):
    """Each rank builds its own data set, and the validation shards are uneven."""

    def train_dataloader(self):
        return DataLoader(TensorDataset(*TRAIN[slice(48) if self.global_rank else slice(48, None)]), 16)

    def val_dataloader(self):
        return DataLoader(TensorDataset(*VAL[slice(3) if self.global_rank else slice(3, None)]), 8)


def first_feature_sign(batch):
    return batch[0][:, 0] > 0


def scenarios():
    """Runs in both processes. Each entry is (module, monitor arguments, data, Trainer options)."""
    data = loaders(TRAIN, VAL)
    fsdp = lambda: {"strategy": ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)}  # noqa: E731
    ddp = lambda **options: lambda: {"strategy": DDPStrategy(), **options}  # noqa: E731
    return {
        "ddp": (Classifier, {"certified_radius": 0.05}, data, ddp()),
        "ddp without sanity check": (Classifier, {}, data, ddp(num_sanity_val_steps=0)),
        "ddp stratified": (Classifier, {"probe_size": 40, "group_by": first_feature_sign}, data, ddp()),
        "ddp by steps": (Classifier, {"every_n_train_steps": 3}, data, ddp()),
        "ddp own shards": (
            OwnShards,
            {"group_by": first_feature_sign},
            (None, None),
            ddp(use_distributed_sampler=False),
        ),
        "ddp replicas": (Classifier, {}, data, ddp(use_distributed_sampler=False)),
        "ddp failure": (Classifier, None, data, ddp()),
        "fsdp": (Sharded, {}, data, fsdp),
        "fsdp by steps": (
            Sharded,
            {"every_n_train_steps": 3, "probe_size": 40},
            data,
            lambda: {**fsdp(), "num_sanity_val_steps": 0},
        ),
        "fsdp failure": (Sharded, None, data, fsdp),
    }
