"""Every public function, class and method says what it is, what it takes and what it returns."""

import inspect
import re

import pytest
from lightning.pytorch import Callback

import lightning_bounds
from lightning_bounds import figures, init

# Lightning, torch and its parametrizations call these and document them.
HOOKS = {*dir(Callback), "forward", "extra_repr", "right_inverse"}


def public_callables():
    for module in (lightning_bounds, init, figures):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value) and not issubclass(value, BaseException):
                yield name, value
                for method_name, method in inspect.getmembers(value, inspect.isroutine):
                    is_ours = (getattr(method, "__module__", None) or "").startswith("lightning_bounds")
                    if is_ours and not method_name.startswith("_") and method_name not in HOOKS:
                        yield f"{name}.{method_name}", method
            elif inspect.isfunction(value):
                yield name, value


def faults(value):
    text, signature = inspect.cleandoc(value.__doc__ or ""), inspect.signature(value)
    found = [] if text and not text.startswith(("Args:", "Returns:", ">>>")) else ["no opening sentence"]
    section = re.search(r"^Args:\n((?: {4}.*\n?)+)", text, re.MULTILINE)
    # Related arguments may share an entry, whose list of names may take several lines.
    entries = re.findall(r"^ {4}((?:\**\w+,\s+)*\**\w+):", section[1], re.MULTILINE) if section else []
    named, taken = set(re.findall(r"\w+", " ".join(entries))), set(signature.parameters) - {"self"}
    found += [f"`Args:` lacks {name}" for name in sorted(taken - named)]
    found += [f"`Args:` has the unknown {name}" for name in sorted(named - taken)]
    has_result = not inspect.isclass(value) and signature.return_annotation not in (None, "None")
    if has_result and not re.search(r"^Returns:\s+\S", text, re.MULTILINE):
        found.append("no `Returns:`")
    return found


@pytest.mark.parametrize("value", [pytest.param(value, id=name) for name, value in public_callables()])
def test_a_public_docstring_gives_the_arguments_and_the_result(value):
    assert faults(value) == []


def test_each_kind_of_omission_is_found():
    def scaled(values, factor, offset) -> float:
        """Args:
            values, factor: Numbers, to which
                offset: is added.
            shift: Gone.

        The result is a number.
        """

    assert faults(scaled) == [
        "no opening sentence",
        "`Args:` lacks offset",
        "`Args:` has the unknown shift",
        "no `Returns:`",
    ]
