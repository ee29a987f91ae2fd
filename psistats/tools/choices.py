"""The tuner's choices: applying them to a function, and keeping them in a file."""

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from psistats.arrays import as_count
from psistats.backends.native import METHODS
from psistats.program.dispatch import tuned
from psistats.system.files import replacing

_FORMAT, _VERSION = "psistats tuning", 2
_COUNTS = ("threads", "block_rows", "launch_threads", "launch_blocks")
_Result = TypeVar("_Result")


class TuningChoices(dict[str, dict[str, Any]]):
    """For each kind and size of call, the backend and the settings that were fastest."""

    def apply(self, function: Callable[..., _Result]) -> Callable[..., _Result]:
        """``function``, with these choices in force while it runs, in its own thread only."""

        @functools.wraps(function)
        def with_choices(*args: Any, **kwargs: Any) -> _Result:
            token = tuned.set({**tuned.get(), **self})
            try:
                return function(*args, **kwargs)
            finally:
                tuned.reset(token)

        return with_choices

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the choices as JSON. An existing file is replaced whole or not at all."""
        text = json.dumps({"format": _FORMAT, "version": _VERSION, "choices": self}, indent=2)
        with replacing(path) as file:
            file.write(f"{text}\n".encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "TuningChoices":
        """Read what `save` wrote."""
        try:
            stored = json.loads(Path(path).read_bytes())
            if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
                raise ValueError("it is not a psistats tuning file")
            if as_count("its version", stored.get("version")) > _VERSION:
                raise ValueError(f"it has the newer version {stored['version']}; upgrade psistats")
            choices = _items("choices", stored.get("choices"))
            return cls({signature: _checked(signature, choice) for signature, choice in choices})
        except ValueError as error:
            raise ValueError(f"cannot load {os.fspath(path)}: {error}") from None


def _items(name: str, value: Any) -> Any:
    if not isinstance(value, dict):
        raise ValueError(f"{name} is {value!r}; expected a JSON object")
    return value.items()


def _checked(signature: str, choice: Any) -> dict[str, Any]:
    checked: dict[str, Any] = {}
    for name, value in _items(f"the choice for {signature!r}", choice):
        if name in _COUNTS:
            checked[name] = as_count(f"{name} for {signature!r}", value)
        elif name == "orders":
            checked[name] = {key: _order(key, steps) for key, steps in _items(name, value)}
        elif name in ("backend", "method") and isinstance(value, str):
            checked[name] = value
        else:
            raise ValueError(f"the choice for {signature!r} has the unknown entry {name}={value!r}")
    if "backend" not in checked:
        raise ValueError(f"the choice for {signature!r} names no backend")
    if checked["backend"] == "cpu" and checked.get("method", "grid") not in METHODS:
        raise ValueError(f"the method for {signature!r} is not one of {list(METHODS)}")
    return checked


def _order(subscripts: str, steps: Any) -> list[list[int]]:
    """Checks a contraction order. Each step must take distinct operands, until one is left."""
    operands = subscripts.count(",") + 1
    for step in steps if isinstance(steps, list) else ():
        taken = isinstance(step, list) and [index for index in range(operands) if index in step]
        operands = operands - len(step) + 1 if taken and len(taken) == len(step) else 0
    if operands != 1:
        raise ValueError(f"{steps!r} is not an order in which to contract {subscripts!r}")
    return [[int(index) for index in step] for step in steps]
