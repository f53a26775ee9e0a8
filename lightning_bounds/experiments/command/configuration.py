"""Builds a run's model and DataModule again from its LightningCLI configuration, without its Trainer."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints

import lightning.pytorch
import pytorch_lightning
import yaml
from jsonargparse import ArgumentParser, get_loader

from lightning_bounds.arguments import is_integer
from lightning_bounds.errors import ConfigurationError, UserCodeError, users_code
from lightning_bounds.experiments.audit.audit import audit

_SUBCOMMANDS = ("fit", "validate", "test", "predict")
_BASES = {
    "model": (lightning.pytorch.LightningModule, pytorch_lightning.LightningModule),
    "data": (lightning.pytorch.LightningDataModule, pytorch_lightning.LightningDataModule),
}
_SAVED_ARGUMENTS = {"model": "hyper_parameters", "data": "datamodule_hyper_parameters"}
_MONITORS = ("BoundsMonitor", "ClassGapMonitor", "PathNormMonitor", "ErrorBoundMonitor")


@dataclass(frozen=True)
class ConfiguredRun:
    """`options` are the arguments for `audit` that follow from the run's Trainer and monitors."""

    model: Any
    datamodule: Any
    options: dict[str, Any]


def _read(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        content = get_loader("yaml")(data.decode(yaml.reader.Reader(data).encoding or "utf-8"))
    except OSError as error:
        raise ConfigurationError(f"The configuration {path} cannot be read: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigurationError(f"The configuration {path} is damaged, or is not YAML: {error}") from None
    if not isinstance(content, dict):
        raise ConfigurationError(f"{path} is no LightningCLI configuration: it has no sections such as `model:`.")
    return content


def _sections(path: Path) -> dict[str, Any]:
    """A configuration may stand under its subcommand, and may keep a section in a file of its own."""
    content = _read(path)
    content = next((content[name] for name in _SUBCOMMANDS if isinstance(content.get(name), dict)), content)
    for name in (*_BASES, "trainer"):
        if isinstance(section := content.get(name), str) and section.lower().endswith((".yaml", ".yml", ".json")):
            content[name] = _read(path.parent / section)
        elif isinstance(section, str) and name in _BASES:
            content[name] = {"class_path": section}
        elif not isinstance(section, dict | None):
            raise ConfigurationError(f"`{name}:` in {path} must hold arguments by name, got {section!r:.80}.")
    return content


def _with_main_as(module: str, value: Any) -> Any:
    """LightningCLI saves a class of the training script under `__main__`, which is now this command."""
    if isinstance(value, dict):
        return {key: _with_main_as(module, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_main_as(module, item) for item in value]
    return module + value.removeprefix("__main__") if str(value).startswith("__main__.") else value


def _class_of(name: str, section: Mapping[str, Any], given: str | None, path: Path) -> str:
    if (found := given or section.get("class_path")) is None:
        raise ConfigurationError(
            f"{path} does not name the class of `{name}:`, which LightningCLI saves only in subclass mode. Give its "
            f"import path, as in `--{name} train.My{name.title()}`."
        )
    if str(found).startswith("__main__."):
        raise ConfigurationError(
            f"{path} names {found}, a class of the training script. Say which script that is, as in "
            f"`--{name} train{found.removeprefix('__main__')}`."
        )
    return str(found)


@contextmanager
def _building(what: str, advice: str = "") -> Iterator[None]:
    """jsonargparse checks the arguments, and runs the user's imports and constructors."""
    try:
        with users_code("It"):
            yield
    except UserCodeError as error:
        raise ConfigurationError(f"{what} cannot be built. {str(error).rstrip('.')}. {advice}".rstrip()) from None
    except SystemExit:
        raise ConfigurationError(
            f"{what} cannot be built: importing its module starts a program. Put that under "
            '`if __name__ == "__main__":`.'
        ) from None


def _instantiated(parser: Any, arguments: dict[str, Any]) -> Any:
    instantiate = parser.instantiate if hasattr(parser, "instantiate") else parser.instantiate_classes  # Before 4.49.
    return instantiate(parser.parse_object(arguments))


def _built(name: str, class_path: str, section: Mapping[str, Any], saved: Any, overrides: Mapping[str, Any]) -> Any:
    """LightningCLI leaves linked arguments out of the configuration. They are among those `saved` in a checkpoint."""
    given = {**(section.get("init_args") or {})} if "class_path" in section else dict(section)
    module, _, attribute = class_path.rpartition(".")
    taken = inspect.signature(getattr(__import__(module, fromlist=[attribute]), attribute)).parameters
    linked = {key: value for key, value in saved.items() if key in taken} if isinstance(saved, Mapping) else {}
    spec = {"class_path": class_path, "init_args": {**linked, **given, **overrides}}
    spec["dict_kwargs"] = section.get("dict_kwargs") or {}
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(_BASES[name], name, fail_untyped=False)
    return _instantiated(parser, {name: spec})[name]


def _trainer_arguments(trainer: Mapping[str, Any]) -> dict[str, Any]:
    """Its precision, and its monitors' arguments that `audit` takes too. One with a prefix may be about a part."""
    defaults = {name: own.default for name, own in inspect.signature(audit).parameters.items()}
    callbacks, found = trainer.get("callbacks") or [], dict[str, Any]()
    for callback in callbacks if isinstance(callbacks, list) else [callbacks]:
        spec = callback if isinstance(callback, dict) else {}
        kind, given = str(spec.get("class_path")).rpartition(".")[2], dict(spec.get("init_args") or {})
        if kind in _MONITORS and not given.get("prefix"):
            if kind not in _MONITORS[:2]:  # Its `probe_size` is for something other than the gaps.
                given.pop("probe_size", None)
            found = {name: value for name, value in given.items() if value != defaults.get(name, value)} | found
    parser = ArgumentParser(exit_on_error=False)
    parser.add_function_arguments(audit, skip={name for name in defaults if name not in found})
    parser.add_argument(
        "--trainer_options.precision", type=get_type_hints(lightning.pytorch.Trainer.__init__)["precision"]
    )
    return dict(_instantiated(parser, found | {"trainer_options": {"precision": trainer.get("precision")}}).as_dict())


def configured_run(
    path: Path, classes: Mapping[str, str | None], settings: Sequence[tuple[str, str, str]], saved: Mapping[str, Any]
) -> ConfiguredRun:
    """Seeds the generators as LightningCLI did, so that a random split comes out the same.

    `classes` are import paths by section, `settings` are overrides as (section, argument, YAML), and `saved` is the
    content of one of the run's checkpoints.
    """
    content = _sections(path)
    if script := next((own.rpartition(".")[0] for own in classes.values() if own), None):
        content = _with_main_as(script, content)
    if not content.keys() & {"model", "trainer"} and not classes["model"]:
        raise ConfigurationError(f"{path} is no LightningCLI configuration: it has neither `model:` nor `trainer:`.")
    wanted = [name for name in _BASES if name == "model" or content.get(name) or classes[name]]
    paths = {name: _class_of(name, content.get(name) or {}, classes[name], path) for name in wanted}
    for name, class_path in paths.items():  # Before seeding, as in the training script.
        with _building(f"`{name}:` of {path}", f"Run this where `{class_path}` can be imported."):
            __import__(class_path.rpartition(".")[0])
    if is_integer(seed := content.get("seed_everything")):
        with _building(f"`seed_everything:` of {path}"):
            lightning.pytorch.seed_everything(seed, workers=True, verbose=False)
    built, trainer = {}, content.get("trainer") or {}
    for name, class_path in paths.items():
        with _building(f"`{name}:` of {path}", f"`--set {name}.NAME=VALUE` gives or changes an argument."):
            overrides = {key: get_loader("yaml")(text) for section, key, text in settings if section == name}
            section, arguments = content.get(name) or {}, saved.get(_SAVED_ARGUMENTS[name])
            built[name] = _built(name, class_path, section, arguments, overrides)
    with _building(f"`trainer:` of {path}"):
        options = _trainer_arguments(trainer)
    return ConfiguredRun(built["model"], built.get("data"), options)
