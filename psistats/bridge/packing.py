"""Packs the arrays of a traced `Posterior` into one vector, and unpacks them on the host.

A framework's cost for each operand exceeds that of copying a small GP, so there is only this one.
"""

import ast
import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array, require
from psistats.bridge.outlines import template
from psistats.cache import Cache, make_key
from psistats.prediction.posterior import process_of
from psistats.prediction.process import GpArrays, Process, symmetric

_NOT_FINITE = (
    "this Posterior holds NaN or infinity. Its covariance is singular, so raise the noise or add "
    "White(jitter) to its kernel; or it was given NaN, a negative noise, or no noise in with_data"
)
# The steps of a rollout share their GPs, which need to be checked and prepared only once.
_unpacked = Cache(max_bytes=2**24)


class Packed(NamedTuple):
    layout: str  # the literal of a `_Layout`, since PyTorch's operators take no objects
    vector: Any


class _Layout(NamedTuple):
    outline: Any  # of the kernel
    shapes: GpArrays


class _Unpacked(NamedTuple):
    processes: dict[int, Process]
    nbytes: int


def pack(xp: Any, outline: Any, arrays: GpArrays) -> Packed:
    shapes = [None if each is None else tuple(map(operator.index, each.shape)) for each in arrays]
    vector = xp.concatenate([each.reshape(-1) for each in arrays if each is not None])
    return Packed(repr((outline, tuple(shapes))), vector)


def shapes_of(layout: str) -> GpArrays:
    return _layout(layout).shapes


def views(gps: tuple[Any, ...], vector: Array) -> list[GpArrays | None]:
    """Cuts up the joined vectors of the ``gps`` that are layouts. The others get None."""
    found: list[GpArrays | None] = []
    start = 0
    for gp in gps:
        arrays = []
        for shape in _layout(gp).shapes if type(gp) is str else ():
            end = start if shape is None else start + math.prod(shape)
            arrays.append(None if shape is None else vector[start:end].reshape(shape))
            start = end
        found.append(GpArrays._make(arrays) if arrays else None)
    return found


def unpack(gps: tuple[Any, ...], vector: Array) -> list[Any]:
    """Returns the ``gps``, with a `Process` in the place of each layout."""
    layouts = tuple(gp if type(gp) is str else None for gp in gps)
    key = make_key([np.ascontiguousarray(vector), layouts])
    if (kept := _unpacked.saved(key)) is None:
        own, is_single = vector.astype(np.float64), vector.dtype == np.float32
        if not np.isfinite(own).all():
            raise ValueError(_NOT_FINITE)
        processes = {
            index: _process(_layout(gps[index]).outline, arrays, is_single)
            for index, arrays in enumerate(views(gps, own))
            if arrays
        }
        _unpacked.put("processes", key, GpArrays(), kept := _Unpacked(processes, 2 * own.nbytes))
    return [kept.processes.get(index, gp) for index, gp in enumerate(gps)]


def _process(outline: Any, arrays: GpArrays, is_single: bool) -> Process:
    require("noise_variance", arrays.noise, "finite and non-negative")
    arrays.inverses[...] = symmetric(arrays.inverses)
    kernel = template((outline,), arrays.Z.shape[1]).with_theta(arrays.theta)
    return process_of(kernel, arrays, kernel.K, is_single, None)


@functools.lru_cache(maxsize=128)
def _layout(literal: str) -> _Layout:
    outline, shapes = ast.literal_eval(literal)
    return _Layout(outline, GpArrays(*shapes))
