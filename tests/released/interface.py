"""Describes the package's interface in plain values, which can be compared with those of the release."""

import contextlib
import inspect
import io
import runpy
import typing
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
import yaml
from lightning import Callback
from torch import nn

import lightning_bounds as lb
from lightning_bounds.dashboard.keys import KEYS

RECIPES = Path(lb.__file__).parents[1] / "recipes"
RULE_METHODS = ("__getitem__", "pointwise", "affine", "add", "multiply", "bilinear", "move", "total")


def public_objects():
    modules = {"": lb, "init.": lb.init, "figures.": lb.figures}
    return {prefix + name: getattr(module, name) for prefix, module in modules.items() for name in module.__all__}


def defining_modules():
    return {name: inspect.getmodule(value).__name__ for name, value in public_objects().items()}


def parameters(function):
    """The parameters as Python writes them, without annotations. Positional-only ones end in a slash."""
    described = {"positional": [], "keyword": []}
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name != "self":
            text = str(parameter.replace(annotation=parameter.empty))
            side = "keyword" if parameter.kind >= parameter.KEYWORD_ONLY else "positional"
            described[side].append(text + "/" * (parameter.kind is parameter.POSITIONAL_ONLY))
    return described


def _is_ours(value):
    return inspect.isclass(value) and value.__module__.startswith("lightning_bounds.")


def _resolved(hint, owner):
    """The class that a quoted annotation names."""
    return getattr(inspect.getmodule(owner), hint, None) if isinstance(hint, str) else hint


def _members(cls):
    """The public methods and attributes that the package gives a class, without the hooks that all callbacks have."""
    members = {}
    for owner in filter(_is_ours, reversed(cls.__mro__)):
        members |= {name: getattr(owner, name) for name in vars(owner) if name[0] != "_"}
        members |= {name: _resolved(hint, owner) for name, hint in inspect.get_annotations(owner).items()}
    hooks = dir(Callback) if issubclass(cls, Callback) else ()
    return {name: member for name, member in members.items() if name[0] != "_" and name not in hooks}


def _classes_given_by(value):
    """The package's classes in a type, or in the result of a function or property."""
    value = getattr(value, "fget", None) or getattr(value, "func", value)
    if inspect.isroutine(value):
        value = _resolved(getattr(value, "__annotations__", {}).get("return"), value)
    if _is_ours(value):
        return [value]
    if typing.get_origin(value) in (None, Callable):
        return []
    return [cls for argument in typing.get_args(value) for cls in _classes_given_by(argument)]


def signatures():
    """Every public function and class, and the members of those classes and of all results."""
    public = {name: value for name, value in public_objects().items() if callable(value)}
    names = {value: name for name, value in public.items()}
    described, waiting, seen = {}, [], set()
    for name, value in public.items():
        if inspect.isclass(value) and issubclass(value, Exception):
            bases = [base.__name__ for base in value.__mro__[1:-2] if not _is_ours(base) or base in names]
            described |= {f"{name} is a {base}": "base class" for base in bases}
        else:
            described[name] = parameters(value)
        waiting += _classes_given_by(value)
    for cls in waiting:
        if cls not in seen:
            seen.add(cls)
            for name, member in _members(cls).items():
                kind = parameters(member) if inspect.isroutine(member) and callable(member) else "attribute"
                described[f"{names.get(cls, cls.__name__)}.{name}"] = kind
                waiting += _classes_given_by(member)
            if issubclass(cls, tuple):
                described[f"{cls.__name__} unpacks to"] = list(cls._fields)
    return described | _rule_methods()


@torch.library.custom_op("released::double", mutates_args=())
def _double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


class _Doubling(nn.Linear):
    def forward(self, x):
        return _double(super().forward(x))


_seen_by_rule = []


@lb.register_rule(_double)
def _double_rule(operation):
    _seen_by_rule[:] = [type(operation)]
    return operation.pointwise(operation["x"], lipschitz=2.0, at_zero=0.0)


def _rule_methods():
    """The methods of whatever a user's rule is handed."""
    lb.log10_lipschitz_bound(_Doubling(2, 2), torch.ones(1, 2))
    return {f"Operation.{name}": parameters(getattr(_seen_by_rule[0], name)) for name in RULE_METHODS}


def state_keys():
    keys = {}
    for options in ({}, {"prefix": "student/"}):
        callbacks = [
            *(lb.BoundsMonitor(**options), lb.ClassGapMonitor(**options), lb.CrossLayerCorrelationMonitor(**options)),
            *(lb.PacBayesMonitor(**options), lb.PathNormMonitor(**options), lb.RobustGapMonitor(0.1, **options)),
            *(lb.SignalPropagationMonitor(**options), lb.PathMagnitudePruning(**options)),
        ]
        keys |= {f"{type(callback).__name__} with {options}": callback.state_key for callback in callbacks}
    for classes in (1, [2, 0], "dog"):
        noise = lb.ClassGradientNoise(classes, 0.1, class_names=["cat", "dog", "fox"])
        keys[f"ClassGradientNoise on {classes}"] = noise.state_key
    return keys


def logged_keys():
    return {key.name: key.kind for key in KEYS}


def flags_of(recipe):
    """The recipe's flags with their defaults, as its own command line prints them."""
    path = str(RECIPES / recipe)
    with (
        mock.patch("sys.argv", [path, "--output=runs", "--print_config"]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_path(path, run_name="__main__")
    return yaml.safe_load(printed.getvalue())


def recipe_flags():
    return {path.name: flags_of(path.name) for path in sorted(RECIPES.glob("*.py"))}
