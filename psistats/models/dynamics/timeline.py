"""When each row was seen, and in which sequence."""

import datetime
import functools
import itertools
import numbers
import reprlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array, Indices, as_array, require
from psistats.models.mpi.ranks import Ranks

Label = str | int | float | None  # None is the one sequence of a model that was given no labels.
_KINDS = {"M": "dates", "m": "durations"}
_QUANTILES = 0.5, 0.75, 0.9, 0.99, 1


class Clock(NamedTuple):
    """Times are held as their distance from an ``origin``, so that large ones lose no digits."""

    kind: str  # "numbers", "dates" or "durations". The last two are measured in seconds.
    origin: Any  # a number, or a date as text

    @classmethod
    def of(cls, times: Any) -> "Clock | None":
        """It is None if there are no times."""
        kind, first = _KINDS.get(times.dtype.kind, "numbers"), times.ravel()[:1]
        if not len(first):
            return None
        return cls(kind, {"dates": str(first[0]), "durations": 0}.get(kind, first.item()))

    @property
    def title(self) -> str:
        """That of a plot's axis, on which the origin lies at `first_number`."""
        return {"dates": f"seconds since {self.origin}", "durations": "seconds"}.get(
            self.kind, "time"
        )

    @property
    def first_number(self) -> float:
        return 0.0 if self.kind == "dates" else float(self.origin)

    def measure(self, times: Any) -> Array:
        if times.size and (kind := _KINDS.get(times.dtype.kind, "numbers")) != self.kind:
            raise TypeError(f"times holds {kind}; the model's times are {self.kind}")
        if self.kind != "numbers" and times.size:
            durations = times - np.datetime64(self.origin) if self.kind == "dates" else times
            return np.asarray(durations / np.timedelta64(1, "s"))
        are_whole = times.dtype.kind in "iu" and isinstance(self.origin, int)
        return np.array(
            (times.astype(object if are_whole else float) - self.origin) if times.size else [],
            float,
        )


@dataclass(frozen=True)
class Timeline:
    """This process's N rows. ``labels`` names the sequences of all processes."""

    times: Array  # (N,), as the ``clock`` measures them
    sequences: Indices  # (N,): each row's place among the labels
    labels: list[Label]
    clock: Clock

    @functools.cached_property
    def order(self) -> Indices:
        """(N,): the rows, by sequence and then by time."""
        return np.lexsort((self.times, self.sequences)).astype(np.int64)

    @functools.cached_property
    def gaps(self) -> Array:
        """(N,): in that order, the time since the row before, or inf at a sequence's start."""
        is_first = np.diff(self.sequences[self.order], prepend=-1) != 0
        return np.where(is_first, np.inf, np.diff(self.times[self.order], prepend=0.0))

    def typical_gaps(self, ranks: Ranks) -> list[float]:
        """The median gap between rows, and any far longer ones, such as those between bursts."""
        gaps = np.concatenate(ranks.collect(self.gaps[(self.gaps > 0) & (self.gaps < np.inf)]))
        found: list[float] = []
        for gap in np.quantile(gaps, _QUANTILES, method="higher").tolist() if len(gaps) else [1.0]:
            if not found or gap > 10 * found[-1]:
                found.append(gap)
        return found

    def paths(self) -> list[Indices]:
        """Each sequence's rows, in order of time."""
        return np.split(self.order, np.flatnonzero(self.gaps == np.inf))[1:]

    def extended(self, times: Any, sequences: Any) -> "Timeline":
        """This one, followed by more rows in its own sequences."""
        measured = self.clock.measure(_read_times(times, None))
        own = {self.labels[place]: place for place in np.unique(self.sequences).tolist()}
        if sequences is None and len(own) != 1:
            raise ValueError(
                f"the model has {len(own)} sequences; say which each time is in, with sequences="
            )
        labels = (
            [*own] * len(measured) if sequences is None else _read_labels(sequences, len(measured))
        )
        for label in (label for label in labels if label not in own):
            raise ValueError(
                f"the model has no sequence {label!r} among {reprlib.repr([*own])}; for a new one "
                "use infer_newX or impute, with NaN in the rows that you want predicted"
            )
        places = np.array([own[label] for label in labels], np.intp)
        return Timeline(
            np.append(self.times, measured),
            np.append(self.sequences, places),
            self.labels,
            self.clock,
        )


def read_timeline(
    times: Any, sequences: Any, count: int, ranks: Ranks, like: Clock | None = None
) -> Timeline:
    """The times of ``count`` rows. With ``like`` they must be of that clock's kind."""
    given = _read_times(times, count)
    clock = next(filter(None, ranks.collect(Clock.of(given))), like)
    assert clock is not None
    measured = (clock if like is None or like.kind == clock.kind else like).measure(given)
    labels = [None] * count if sequences is None else _read_labels(sequences, count)
    every = list(itertools.chain(*ranks.collect(list(dict.fromkeys(labels)))))
    places = {label: place for place, label in enumerate(every)}
    for label in (label for place, label in enumerate(every) if places[label] != place):
        name = "the one sequence" if label is None else f"sequence {label!r}"
        raise ValueError(
            f"{name} has rows on more than one rank; each rank must hold whole sequences, with "
            "labels of their own in sequences="
        )
    return Timeline(measured, np.array([places[label] for label in labels], np.intp), every, clock)


def _read_times(value: Any, count: int | None) -> Any:
    """Returns a vector of NumPy's whole numbers, floats, dates or durations."""
    if unit := getattr(getattr(value, "dtype", None), "unit", None):  # pandas' dates with a zone
        value = value.to_numpy(f"datetime64[{unit}]")
    times = np.asanyarray(value)
    if (
        times.dtype == object
        and times.size
        and isinstance(times.flat[0], datetime.date | datetime.timedelta)
    ):
        times = np.reshape([_as_numpy_time(each) for each in times.flat], times.shape)
    if times.size and hasattr(times.flat[0], "to_timestamp"):
        raise TypeError("times holds periods; turn them into dates with their to_timestamp")
    if times.dtype.kind in "UST" or (times.size and isinstance(times.flat[0], str)):
        raise TypeError(
            "times holds text; turn it into numbers or dates, as pandas.to_datetime does"
        )
    if times.dtype.kind in _KINDS and not np.ma.isMaskedArray(times):
        if np.isnat(times).any():
            raise ValueError(f"times[{np.isnat(times).argmax()}] is NaT; every row needs a time")
        if np.datetime_data(times.dtype)[0] in "YM":
            if times.dtype.kind == "m":
                raise ValueError("times holds months or years, which vary in length; pass numbers")
            times = times.astype("datetime64[D]")
    elif times.dtype.kind not in "iu" or np.ma.isMaskedArray(times):
        require("times", times := as_array("times", times), "finite")
    is_vector = times.ndim <= 1 or times.shape[1:] == (1,)
    if not is_vector or count not in (None, times.size):
        expected = "(N,)" if count is None else f"(N,) = ({count},), one for each row"
        raise ValueError(f"times has shape {times.shape}; expected {expected}")
    return np.asarray(times).ravel()


def _as_numpy_time(item: Any) -> Any:
    if hasattr(item, "to_numpy"):  # pandas' own, which may have nanoseconds
        return item.to_numpy()
    if isinstance(item, datetime.timedelta):
        return np.timedelta64(item)
    if getattr(item, "tzinfo", None):
        item = item.astimezone(datetime.timezone.utc).replace(tzinfo=None)
    return np.datetime64(item)


def _read_labels(value: Any, count: int) -> list[Label]:
    """One label may stand for all the rows."""
    if isinstance(value, str | bytes) or not hasattr(value, "__len__"):
        return [_as_label(value)] * count
    if np.ma.is_masked(value):
        raise ValueError("sequences is masked in places; every row needs a label")
    if getattr(value, "ndim", 1) != 1 and np.shape(value) != (count, 1):
        raise ValueError(
            f"sequences has shape {tuple(np.shape(value))}; expected (N,) = ({count},)"
        )
    items = np.asarray(value).ravel() if hasattr(value, "ndim") else value
    if len(items) != count:
        raise ValueError(f"sequences has {len(items)} labels; expected {count}, one for each row")
    return list(map(_as_label, items))


def _as_label(item: Any) -> Label:
    """Labels that are neither numbers nor text go by their text, so that a file can hold them."""
    if isinstance(item, tuple):
        return repr(tuple(map(_as_label, item)))
    if (
        item is None
        or str(item) in ("<NA>", "NaT")
        or (isinstance(item, float | np.floating) and np.isnan(item))
    ):
        raise ValueError(f"sequences holds {item!r}; every row needs a label")
    if isinstance(item, datetime.date | np.datetime64):
        date = item if isinstance(item, np.datetime64) else _as_numpy_time(item)
        return str(np.datetime_as_string(date, unit="auto"))
    if isinstance(item, datetime.timedelta | np.timedelta64):
        duration = item if isinstance(item, np.timedelta64) else _as_numpy_time(item)
        return f"{duration / np.timedelta64(1, 's')} s"
    if not isinstance(item, numbers.Real | np.bool_):
        return str(item)
    return int(item) if isinstance(item, numbers.Integral | np.bool_) else float(item)
