"""The contract, continued: two processes on the CPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy, SingleDeviceStrategy

from lightning_bounds import BoundsMonitor, CannotMeasureError, MonitorWarning, PathNormMonitor
from lightning_bounds.engine.ranks import unsupported_strategy
from lightning_bounds.quantities import correlation
from tests.helpers.harness import (
    Classifier,
    all_values,
    assert_has,
    fit,
    loaders,
    make_trainer,
    mlp,
    said,
    seed_all,
)
from tests.helpers.ranks import TRAIN, TWO_RANKS, VAL, scenarios, whole_state


def in_one_process(net, **arguments):
    monitor = BoundsMonitor(**arguments)

    class WithData(Classifier):
        def train_dataloader(self):
            return loaders(TRAIN)[0]

    make_trainer(monitor, accelerator="cpu").validate(WithData(net), loaders(val=VAL)[1], verbose=False)
    return {key: value for key, value in monitor.history[-1].items() if "/" in key}


def fails_on_rank_1_in_the_first_epoch(module):
    def batch_fn(batch):
        if module.global_rank == 1 and module.current_epoch == 0 and module.global_step > 0:
            raise OSError("the disk is gone")
        return batch

    return batch_fn


def main(folder):
    results, measured_weights = {}, []
    original = correlation.graph_correlations
    correlation.graph_correlations = lambda *args: (measured_weights.append(1), original(*args))[1]
    for name, (module_class, arguments, data, options) in scenarios().items():
        states = []
        for is_monitored in (False, True):
            seed_all()
            module = module_class(mlp(noisy="fsdp" not in name))
            monitor = BoundsMonitor(
                **({"batch_fn": fails_on_rank_1_in_the_first_epoch(module)} if arguments is None else arguments)
            )
            trainer = fit(module, *[monitor] * is_monitored, data=data, **TWO_RANKS, **options())
            states.append({**whole_state(module), "rng": torch.get_rng_state()})
        results[name] = {"states": states, "history": monitor.history, "notes": said(monitor)}
    torch.save({**results, "measured_weights": len(measured_weights)}, Path(folder, f"{trainer.global_rank}.pt"))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    subprocess.run([*launch, "-m", __name__, folder], cwd=Path(__file__).parents[2], timeout=300, check=True)
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(2)]


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("name", scenarios())
def test_values_equal_those_of_one_process_and_training_is_identical(ranks, name):
    for rank in ranks:
        torch.testing.assert_close(*rank[name]["states"], rtol=0, atol=0)
    first = ranks[0][name]
    assert first["history"] == ranks[1][name]["history"]
    net = mlp(noisy="fsdp" not in name)
    net.load_state_dict({key: value for key, value in first["states"][1].items() if key != "rng"})
    arguments = {key: value for key, value in (scenarios()[name][1] or {}).items() if not key.startswith("every")}
    expected = in_one_process(net, **arguments)
    if "fsdp" in name:
        assert "Under FSDP2" in first["notes"]
        expected = {key: value for key, value in expected.items() if not key.startswith(("path", "lipschitz"))}
    if "own shards" in name:
        # Found on the first rank's own examples.
        del expected["lipschitz/log10_measured"], expected["lipschitz_l2/log10_measured"]
    assert_has(first["history"][-1], expected)
    if "failure" in name:
        assert "the disk is gone" in first["notes"]
        assert "class_gap/worst" not in first["history"][0]
        assert "cross_layer/alignment" in first["history"][0]


@pytest.mark.xdist_group("ranks")
def test_weights_are_measured_on_one_rank(ranks):
    assert [rank["measured_weights"] for rank in ranks] == [2 * len(scenarios()), 0]


def test_spawned_processes_bring_the_history_back():
    module, monitor = Classifier(), BoundsMonitor()
    trainer = fit(module, monitor, data=loaders(TRAIN, VAL), strategy="ddp_spawn", **TWO_RANKS)
    assert len(monitor.history) == 2
    assert_has(monitor.history[-1], all_values(module.net, TRAIN, VAL))
    assert trainer.callback_metrics["class_gap/worst"].item() == pytest.approx(monitor.history[-1]["class_gap/worst"])


def test_other_strategies_are_refused_by_name_at_the_start():
    class DeepSpeedStrategy(SingleDeviceStrategy):
        pass

    with pytest.raises(CannotMeasureError, match="DeepSpeedStrategy is not supported"):
        fit(Classifier(), PathNormMonitor(), strategy=DeepSpeedStrategy(), accelerator="cpu")
    with pytest.warns(MonitorWarning, match="Nothing is measured"):
        fit(Classifier(), monitor := BoundsMonitor(), strategy=DeepSpeedStrategy(), accelerator="cpu")
    assert monitor.history == []
    tensor_parallel = make_trainer(
        strategy=ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2), **TWO_RANKS
    )
    assert "Tensor parallelism" in unsupported_strategy(tensor_parallel)


if __name__ == "__main__":
    main(sys.argv[1])
