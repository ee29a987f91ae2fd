"""Makes paramz's changes all or nothing, and lets any part of a model be copied alone."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paramz
from paramz.param import ParamConcatenation


@contextlib.contextmanager
def one_change(part: Any) -> Iterator[None]:
    """What is done within is evaluated once, at the end, and is accepted or undone as a whole."""
    root = part._highest_parent_
    if not root.update_model():
        yield
        return
    root.update_model(False)
    try:
        yield
    except BaseException:
        root._undo()
        root.traverse(lambda each: each.set_updates(True))
        with root._together():
            raise
    root.update_model(True)


def _at_once(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def change(self: Any, *args: Any, **kwargs: Any) -> Any:
        with one_change(self):
            return method(self, *args, **kwargs)

    return change


class Part(paramz.core.parameter_core.Parameterizable):
    """What a parameter, a group of them and a model have in common."""

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, slice | tuple | np.ndarray | int | list):
            try:  # on scratch first, as NumPy may fail half-way through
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
        return self.copy()  # a shallow one would take the parameters away from the original

    # A model overrides these three. A part on its own has no evaluation to refuse a change.
    def _keep_constraints(self) -> None:
        pass

    def _undo(self) -> None:
        pass

    def _together(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class Branch(Part, paramz.Parameterized):
    """A part that has parts. Their state leaves out their parent, which takes them up again."""

    constrain = _at_once(paramz.Parameterized.constrain)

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
        start = 0
        for parameter in self.flattened_parameters:
            values = self.param_array[start : start + parameter.size]
            parameter.values[...] = values.reshape(parameter.shape)
            start += parameter.size

    def __getstate__(self) -> dict[str, Any]:
        operations = {name: each.copy() for name, each in self._index_operations.items()}
        alone = {"_parent_": None, "_parent_index_": None, "_index_operations": operations}
        return {**super().__getstate__(), **alone}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for part in state["parameters"]:
            if not part.has_parent():
                part.add_observer(self, self._pass_through_notify_observers, -np.inf)
                part.set_updates(state["_update_on"])
        super().__setstate__(state)


class _Selection(ParamConcatenation):
    """Parameters chosen by a pattern, which paramz would constrain one after another."""

    constrain = _at_once(ParamConcatenation.constrain)
    constrain_positive = _at_once(ParamConcatenation.constrain_positive)
    constrain_negative = _at_once(ParamConcatenation.constrain_negative)
    constrain_bounded = _at_once(ParamConcatenation.constrain_bounded)
    constrain_fixed = fix = _at_once(ParamConcatenation.constrain_fixed)

    @property
    def _highest_parent_(self) -> Any:
        return self.params[0]._highest_parent_
