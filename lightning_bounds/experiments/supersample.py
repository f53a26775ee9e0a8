"""Trains a module many times on halves of a supersample, and keeps each run's predictions in a folder."""

import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

from lightning_bounds.arguments import checked_integer
from lightning_bounds.classwise.information import Array
from lightning_bounds.dashboard.notes import Notes
from lightning_bounds.engine.options import Options
from lightning_bounds.errors import ConfigurationError
from lightning_bounds.experiments import identity, records, trainers
from lightning_bounds.experiments.arguments import checked_length, checked_options
from lightning_bounds.experiments.recorder import Examples, SupersampleRecorder
from lightning_bounds.experiments.records import RecordError, RunRecord
from lightning_bounds.experiments.results import SupersampleResults
from lightning_bounds.isolation.state import preserved
from lightning_bounds.quantities.classes import ClassTags
from lightning_bounds.reporting.loggers import is_a

_PAIRS, _MASK, _TRAINING = range(3)  # Separate random streams: a run's seed must say nothing of its mask.


class SupersampleExperiment:
    """An experiment that bounds each class's generalization gap by conditional mutual information (CMI).

    It draws pairs of examples, a supersample, and trains each run on one example of every pair. A run depends only on
    `seed` and its place in the plan, so any process can train it, once. `runs` and `supersamples` can be raised later.

    Args:
        dataset: Examples as the module's steps take them, with a length and indices.
        build_module: Returns a new, untrained LightningModule of either namespace. It is called after seeding.
        folder: Holds one record per run, and `tensorboard/`.
        max_epochs: Epochs per run.
        pairs: The size of each run's training set. By default, half the data set.
        runs: Runs per supersample. The estimates' bias falls with the square root of this.
        supersamples: How often the pairs are drawn anew. Several give a spread.
        batch_size: For training.
        seed: Decides the pairs, the masks and each run's seed.
        class_names: One name per class, in label order.
        every_n_epochs: Record predictions after every nth epoch, and after the last.
        clean_dataset: The same examples in the same order without augmentation, to predict on.
        clean_collate_fn: Collates for predicting and validation, if the training loader's `collate_fn` mixes examples.
        val_dataset: Other examples, for a module or callback that steers by validation. By default validation gets
            one batch of the run's training examples, so that the held-out half never reaches training.
        prediction_batch_size: By default `batch_size`.
        trainer_options: Further arguments of the Trainer, deep-copied for each run.
        loader_options: Further arguments of the DataLoaders, such as `num_workers` and `collate_fn`.
        submodule, batch_fn, output_fn: As for `ClassGapMonitor`.
        progress: Print a line after each run, and show the Trainer's bar in a terminal.
    """

    def __init__(
        self,
        dataset: Any,
        build_module: Callable[[], Any],
        folder: str | Path,
        *,
        max_epochs: int,
        pairs: int | None = None,
        runs: int = 20,
        supersamples: int = 1,
        batch_size: int = 64,
        seed: int = 0,
        class_names: Iterable[str] | None = None,
        every_n_epochs: int = 1,
        clean_dataset: Any = None,
        clean_collate_fn: Callable[[Any], Any] | None = None,
        val_dataset: Any = None,
        prediction_batch_size: int | None = None,
        trainer_options: Mapping[str, Any] | None = None,
        loader_options: Mapping[str, Any] | None = None,
        submodule: str | None = None,
        batch_fn: Callable[[Any], tuple[Any, Any]] | None = None,
        output_fn: Callable[[Any], Tensor] | None = None,
        progress: bool = True,
    ) -> None:
        size = checked_length("dataset", dataset)
        pairs = checked_integer("pairs", max(1, size // 2) if pairs is None else pairs)
        runs, supersamples = checked_integer("runs", runs), checked_integer("supersamples", supersamples)
        max_epochs = checked_integer("max_epochs", max_epochs)
        every_n_epochs = checked_integer("every_n_epochs", every_n_epochs)
        batch_size = checked_integer("batch_size", batch_size)
        prediction_batch_size = batch_size if prediction_batch_size is None else prediction_batch_size
        prediction_batch_size = checked_integer("prediction_batch_size", prediction_batch_size)
        if runs < 2:
            raise ConfigurationError("One run always gives a mutual information of 0. Pass `runs=2` or more.")
        if 2 * pairs > size:
            raise ConfigurationError(f"{pairs:,} pairs need {2 * pairs:,} examples, and `dataset` has {size:,}.")
        seed = checked_integer("seed", seed, least=0, most=2**32 - 1)
        if clean_dataset is not None and checked_length("clean_dataset", clean_dataset) != size:
            raise ConfigurationError(f"`clean_dataset` has {len(clean_dataset):,} examples, and `dataset` {size:,}.")
        if val_dataset is not None and not checked_length("val_dataset", val_dataset):
            raise ConfigurationError("`val_dataset` is empty. Give it examples, or leave it out.")
        if isinstance(build_module, nn.Module) or not callable(build_module):
            raise ConfigurationError(
                f"`build_module` must be a function that returns a new LightningModule, as in `lambda: Model()`; got "
                f"a {type(build_module).__name__}."
            )
        self.folder = Path(folder)
        self._dataset, self._val_dataset, self._build_module = dataset, val_dataset, build_module
        self._pairs, self._batch_size, self._seed, self._progress = pairs, batch_size, seed, progress
        self._tags = ClassTags(class_names)
        self._plan = [(supersample, run) for supersample in range(supersamples) for run in range(runs)]
        self._epochs = [*range(every_n_epochs, max_epochs, every_n_epochs), max_epochs]
        self._options = Options.among(locals())
        self._every_n_epochs = every_n_epochs
        self._trainer_options = checked_options("trainer_options", trainer_options)
        self._loader_options = checked_options("loader_options", loader_options)
        self._clean_options = {**self._loader_options, "drop_last": False}
        if clean_collate_fn is not None:
            self._clean_options["collate_fn"] = clean_collate_fn
        self._clean = self._loader(dataset if clean_dataset is None else clean_dataset, prediction_batch_size)
        self._digests: dict[int, str] = {}

    def run(self) -> SupersampleResults:
        """Train the runs that the folder lacks, and gather all.

        Returns: What `gather` returns.
        """
        self.train()
        return self.gather()

    def train(self, *, job: int = 0, jobs: int = 1) -> None:
        """Train this process's share of the runs that the folder lacks. Several processes can share the folder.

        Args:
            job, jobs: This is process number `job`, from 0, of `jobs`. It takes every `jobs`th run.
        """
        jobs = checked_integer("jobs", jobs)
        job = checked_integer("job", job, least=0, most=jobs - 1)
        self.folder.mkdir(parents=True, exist_ok=True)
        own, done = self._plan[job::jobs], set(self._finished())
        missing = [key for key in own if key not in done]
        self._say(f"{len(missing)} of {len(own)} runs to train, into {self.folder}")
        examples: dict[int, Examples] = {}
        notes: Notes = {}
        start = time.monotonic()
        for count, (supersample, run) in enumerate(missing, 1):
            path = self.folder / records.record_name(supersample, run)
            if supersample not in examples:
                keys = self._indices(supersample).flatten().tolist()
                examples = {supersample: Examples(self._clean, self._loader(self._dataset, self._batch_size), keys)}
            record = self._train_one(supersample, run, examples[supersample], notes)
            if path.exists():  # Another process got there first, maybe one of another experiment.
                found = records.read_record(path)
                records.require_alike(path, found, "this one", record)
                if (found.supersample, found.run) != (supersample, run):
                    raise RecordError(f"{path} holds a different run than its name says. Restore its original name.")
            else:
                records.write_record(record, path)
            left = timedelta(seconds=round((time.monotonic() - start) / count * (len(missing) - count)))
            self._say(f"{count} of {len(missing)} done (supersample {supersample}, run {run}), about {left} left")

    def gather(self, *, allow_missing: bool = False) -> SupersampleResults:
        """Read the runs, and write each class's gap and bounds by epoch into the folder's `tensorboard/`.

        Args:
            allow_missing: Use the runs that are finished, instead of raising `RecordError` for the others.
        Returns: The runs, with methods that compute their gaps and bounds.
        """
        finished = self._finished()
        missing = [records.record_name(*key) for key in self._plan if key not in finished]
        if missing and not allow_missing:
            raise RecordError(
                f"{self.folder} lacks {len(missing)} of {len(self._plan)} runs: {', '.join(missing[:3])}"
                f"{', ...' * (len(missing) > 3)}. Call `train()`, or pass `allow_missing=True` to use the others."
            )
        results = SupersampleResults.of([finished[key] for key in self._plan if key in finished], self._tags.names)
        results.write_tensorboard(self.folder / "tensorboard")
        return results

    def _say(self, text: str) -> None:
        if self._progress:
            with suppress(OSError, ValueError):  # A closed pipe must not end the experiment.
                print(f"{type(self).__name__}: {text}", file=sys.stderr, flush=True)

    def _stream(self, purpose: int, supersample: int, run: int = 0) -> np.random.RandomState:
        # Unlike a Generator's, these numbers are the same in every release of NumPy.
        return np.random.RandomState([self._seed, purpose, supersample, run])

    def _indices(self, supersample: int) -> Array:
        order = self._stream(_PAIRS, supersample).permutation(len(self._dataset))
        return order[: 2 * self._pairs].reshape(-1, 2).astype(np.int64)

    def _loader(self, dataset: Any, batch_size: int, *, trains: bool = False) -> DataLoader[Any]:
        options = self._loader_options if trains else self._clean_options
        return DataLoader(dataset, batch_size, shuffle=trains, **options)

    def _digest(self, supersample: int) -> str:
        if supersample not in self._digests:
            keys = self._indices(supersample).flatten().tolist()
            self._digests[supersample] = identity.examples_digest(self._clean, keys)
        return self._digests[supersample]

    @cached_property
    def _settings(self) -> dict[str, Any]:
        with preserved(seed=0):
            module, other = (trainers.original_module(self._build_module()) for _ in range(2))
        if not is_a(module, "LightningModule"):
            raise ConfigurationError(f"`build_module` must return a LightningModule, got {type(module).__name__}.")
        if shared := identity.shared_learned_tensors(module, other):
            raise ConfigurationError(
                f"`build_module` returns the same `{shared[0]}` each time, so a run would start from what the last one "
                "learned. Build or deep-copy the network inside the function."
            )
        sample = self._indices(0).flatten()[: identity.DIGEST_BATCH].tolist()
        return {
            **{"seed": self._seed, "pairs": self._pairs, "batch_size": self._batch_size},
            **{"max_epochs": self._epochs[-1], "every_n_epochs": self._every_n_epochs},
            **{"dataset size": len(self._dataset), "data": identity.examples_digest(self._clean, sample)},
            **({} if self._val_dataset is None else {"validation size": len(self._val_dataset)}),
            **({"drop_last": True} if self._loader_options.get("drop_last") else {}),
            **identity.learner_settings(module, self._trainer_options),
        }

    def _finished(self) -> dict[tuple[int, int], RunRecord]:
        settings, found = self._settings, records.read_folders([self.folder])
        for path, record in found.items():
            records.require_settings(path, record, settings, "this one")
            records.require_same_examples(path, record.examples == self._digest(record.supersample), "this one")
        return {(record.supersample, record.run): record for record in found.values()}

    def _train_one(self, supersample: int, run: int, examples: Examples, notes: Notes) -> RunRecord:
        indices, digest = self._indices(supersample), self._digest(supersample)
        mask = self._stream(_MASK, supersample, run).randint(2, size=self._pairs, dtype=np.int64)
        chosen = indices[np.arange(self._pairs), mask].tolist()
        seed = int(self._stream(_TRAINING, supersample, run).randint(2**31, dtype=np.int64))
        recorder = SupersampleRecorder(self._options, examples, self._tags, notes)
        generator_owners = [self._dataset, self._val_dataset, self._loader_options]
        with trainers.seeded(generator_owners, seed), trainers.without_banners():
            module = self._build_module()
            loaders = [self._loader(Subset(self._dataset, chosen), self._batch_size, trains=True)]
            if trainers.defines_validation(module):
                own = Subset(self._clean.dataset, chosen[: self._batch_size])
                loaders.append(self._loader(own if self._val_dataset is None else self._val_dataset, self._batch_size))
            options = {**self._trainer_options, "max_epochs": self._epochs[-1]}
            root = self.folder / "logs" / Path(records.record_name(supersample, run)).stem
            shows_bar = self._progress and sys.stdout.isatty()
            trainers.new_trainer(module, recorder, options, root=root, shows_bar=shows_bar).fit(module, *loaders)
        predictions = recorder.predictions_after(self._epochs).numpy()
        assert examples.labels is not None
        labels, epochs = examples.labels.view(-1, 2).numpy(), np.array(self._epochs, np.int64)
        return RunRecord(
            supersample, run, self._settings, digest, recorder.classes, indices, labels, mask, epochs, predictions
        )
