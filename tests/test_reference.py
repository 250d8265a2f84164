"""The API reference is made from the docstrings, so they must be whole."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import vitfast

NAMES = [found.name for found in pkgutil.iter_modules(vitfast.__path__, "vitfast.") if found.ispkg]
PACKAGES = [
    package
    for package in (vitfast, *map(importlib.import_module, NAMES))
    if getattr(package, "__all__", None)
]


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("vitfast")


def explained(*docstrings):
    """The names under Args or Attributes. Several may share an entry, with commas between them."""
    text = "\n\n".join(inspect.cleandoc(docstring or "") for docstring in docstrings)
    sections = "".join(re.findall(r"^(?:Args|Attributes):\n((?: {4}.*\n?)+)", text, re.MULTILINE))
    return set(
        re.findall(r"\w+", " ".join(re.findall(r"^ {4}([*\w][*\w, ]*):\s+\S", sections, re.MULTILINE)))
    )


def arguments(function):
    return [
        name
        for name in inspect.signature(function).parameters
        if name not in ("self", "cls") and name[0] != "_"
    ]


def own_methods(cls):
    """An override of another library's method has that library's arguments, and its documentation."""
    foreign = [base for base in cls.__mro__ if not is_ours(base)]
    for name, method in inspect.getmembers(cls, inspect.isroutine):
        overrides = [
            base for base in foreign if name in vars(base) and (base, name) != (torch.nn.Module, "forward")
        ]
        if is_ours(method) and not name.startswith("_") and not overrides:
            yield name, method


def inherited(cls):
    """What a base class of another library takes, and explains."""
    bases = (base for base in cls.__mro__ if not is_ours(base) and base.__module__.startswith("transformers"))
    return {each for base in bases for each in arguments(base.__init__)}


def gaps(name, thing):
    if not thing.__doc__:
        yield f"{name} has no docstring"
    if inspect.isclass(thing):
        built_here = is_ours(thing.__init__) or dataclasses.is_dataclass(thing) or issubclass(thing, tuple)
        wanted = [each for each in arguments(thing) if each not in inherited(thing)] if built_here else []
        found = explained(thing.__doc__, thing.__init__.__doc__)
        for method_name, method in own_methods(thing):
            if missing := [
                each for each in arguments(method) if each not in explained(inspect.getdoc(method))
            ]:
                yield f"{name}.{method_name}: {', '.join(missing)}"
    else:
        wanted, found = arguments(thing), explained(thing.__doc__)
    if missing := [each for each in wanted if each not in found]:
        yield f"{name}: {', '.join(missing)}"


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.__name__)
def test_every_public_name_explains_each_argument(package):
    public = {name: getattr(package, name) for name in package.__all__}
    ours = {name: thing for name, thing in public.items() if is_ours(thing) and callable(thing)}
    missing = [gap for name, thing in ours.items() for gap in gaps(name, thing)]
    assert not missing, "\n".join(missing)


def test_an_argument_that_is_only_mentioned_is_not_explained():
    def scale(x, low, high, *, factor):
        """Multiply x.

        Args:
            low, high: the range, which is applied before
                factor: it is not an entry.
        """

    assert list(gaps("scale", scale)) == ["scale: x, factor"]


def test_the_reference_has_every_public_package():
    page = (Path(__file__).parents[1] / "docs" / "reference.md").read_text()
    assert set(re.findall(r"^::: (.*)", page, re.MULTILINE)) == {package.__name__ for package in PACKAGES}
