"""Makes each change to a model all or nothing: one that cannot be evaluated is undone."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paramz
from paramz.param import ParamConcatenation

from psistats.arrays.labels import Names


@contextlib.contextmanager
def one_change(part: "Part | _Selection") -> Iterator[None]:
    """All changes in this block are evaluated once, at its end, and kept or undone together."""
    root = part._highest_parent_
    if not root.update_model():
        yield
        return
    root.update_model(False)
    try:
        yield
    except BaseException:
        root._undo_changes()
        root.traverse(lambda each: each.set_updates(True))
        with root._together():
            raise
    root.update_model(True)


def _as_one_change(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def change(self: Any, *args: Any, **kwargs: Any) -> Any:
        with one_change(self):
            return method(self, *args, **kwargs)

    return change


class Part(paramz.core.parameter_core.Parameterizable):
    """What a parameter, a group of them and a model have in common."""

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, slice | tuple | np.ndarray | int | list):
            try:  # NumPy may fail half-way through, so the assignment is tried on scratch first.
                np.empty_like(self.param_array, subok=False)[key] = value
            except Exception:
                root = self._highest_parent_
                with root._together() if root.update_model() else contextlib.nullcontext():
                    raise
        super().__setitem__(key, value)

    def update_model(self, updates: bool | None = None) -> Any:
        """Turn the evaluation after each change on or off; with no argument, say which it is."""
        if updates is False and self._highest_parent_._update_on:
            self._highest_parent_._keep_constraints()
        return super().update_model(updates)

    def copy(self, memo: dict[int, Any] | None = None) -> Any:
        """A copy with the same values and constraints, which belongs to no other model."""
        return copy.deepcopy(self, memo)

    def __copy__(self) -> Any:
        return self.copy()  # A shallow copy would take the parameters away from the original.

    # A model overrides the rest. A part on its own has no evaluation to refuse a change.
    def _keep_constraints(self) -> None:
        pass

    def _undo_changes(self) -> None:
        pass

    def _together(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _column_names(self, parameter: str) -> Names:
        return None


class Branch(Part, paramz.Parameterized):
    """A part that has parts of its own."""

    constrain = _as_one_change(paramz.Parameterized.constrain)

    def __getitem__(self, name: Any, paramlist: Any = None) -> Any:
        found = super().__getitem__(name, paramlist)
        return _Selection(found.params) if isinstance(found, ParamConcatenation) else found

    def trigger_update(self, trigger_parent: bool = True) -> None:
        """Evaluate the model again, if updates are on."""
        # paramz 0.10 keeps the flat array from fixed groups, and from all while updates are off.
        if getattr(self, "_model_initialized_", False):
            self._spread_values()
        super().trigger_update(trigger_parent)

    def _spread_values(self) -> None:
        for parameter, span in spans_of(self):
            parameter.values[...] = self.param_array[span].reshape(parameter.shape)


def spans_of(branch: Branch) -> Iterator[tuple[Part, slice]]:
    """Yields each of its parameters, with that one's place in the flat array."""
    end = 0
    for parameter in branch.flattened_parameters:
        yield parameter, slice(end, end := end + parameter.size)


class _Selection(ParamConcatenation):
    """Parameters chosen by a pattern, which paramz would constrain one after another."""

    constrain = _as_one_change(ParamConcatenation.constrain)
    constrain_positive = _as_one_change(ParamConcatenation.constrain_positive)
    constrain_negative = _as_one_change(ParamConcatenation.constrain_negative)
    constrain_bounded = _as_one_change(ParamConcatenation.constrain_bounded)
    constrain_fixed = fix = _as_one_change(ParamConcatenation.constrain_fixed)

    @property
    def _highest_parent_(self) -> Any:
        return self.params[0]._highest_parent_
