"""Shows how a fit is going: a bar for a person who is watching, and plain lines for a log."""

import math
import sys
import time

_SECONDS_BETWEEN_LINES = 1.0
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {n:.0f}/{total} {unit} [{elapsed}<{remaining}{postfix}]"


class Display:
    """What a fit reports its progress to. This base class shows nothing."""

    def begin(self, title: str, total: int, unit: str) -> None:
        """A stage of a fit starts, which has at most ``total`` iterations or passes."""

    def show(self, done: float, evaluations: int, bound: float) -> None:
        """Reports progress. This is called far more often than a person could read."""

    def end(self, status: str) -> None:
        """The stage is over."""


def choose_display(messages: bool) -> Display:
    if not messages:
        return Display()
    return _Bar() if sys.stdout.isatty() or "ipykernel" in sys.modules else _Lines()


class _Lines(Display):
    def __init__(self) -> None:
        self._began = time.perf_counter()

    def begin(self, title: str, total: int, unit: str) -> None:
        self._printed_at, self._unprinted = -math.inf, ""
        print(f"{title}\n{'seconds':>9} {'evaluations':>12} {'bound':>17}", flush=True)

    def show(self, done: float, evaluations: int, bound: float) -> None:
        now = time.perf_counter()
        self._unprinted = f"{now - self._began:9.1f} {evaluations:12d} {bound:17.9g}\n"
        if now - self._printed_at >= _SECONDS_BETWEEN_LINES:
            print(self._unprinted, end="", flush=True)
            self._printed_at, self._unprinted = now, ""

    def end(self, status: str) -> None:
        print(self._unprinted + status, flush=True)


class _Bar(Display):
    def begin(self, title: str, total: int, unit: str) -> None:
        from tqdm import tqdm

        self._bar = tqdm(
            desc=title, total=total, unit=unit, file=sys.stdout, miniters=0, bar_format=_BAR
        )

    def show(self, done: float, evaluations: int, bound: float) -> None:
        self._bar.set_postfix_str(f"bound {bound:.7g}", refresh=False)
        self._bar.update(done - self._bar.n)

    def end(self, status: str) -> None:
        self._bar.close()
        print(status, flush=True)
