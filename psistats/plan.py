"""What `PSICOMP.plan` returns. Pickles name these classes here."""

from dataclasses import dataclass
from typing import NamedTuple

from psistats.system.machine import format_bytes


class Bytes(NamedTuple):
    host: int
    device: int

    def __str__(self) -> str:
        return f"{format_bytes(self.host)} host, {format_bytes(self.device)} device"


@dataclass(frozen=True)
class Plan:
    """How a problem would be computed. Peaks are for the larger of the value and gradient calls."""

    problem: str
    backend: str
    reason: str
    exact: bool
    method: str
    block_rows: int  # rows that the covariance code takes at a time
    backend_block_rows: int  # rows that each of the backend's threads takes at a time
    threads: int
    peak_bytes: Bytes  # outputs plus working memory
    min_peak_bytes: Bytes  # the least that any blocking could reach
    precision: str = "double"  # or "mixed"; if that was asked for in vain, the reason follows

    def __str__(self) -> str:
        inner = f", {self.backend_block_rows} in the backend" if self.backend_block_rows else ""
        lines = {
            "problem": self.problem,
            "backend": f"{self.backend}, because {self.reason}",
            "method": f"{'exact' if self.exact else 'approximate'}: {self.method}",
            "precision": self.precision,
            "blocks": f"{self.block_rows} rows at a time{inner}; threads: {self.threads}",
            "peak": self.peak_bytes,
            "least peak": self.min_peak_bytes,
        }
        return "\n".join(f"{name:<11} {text}" for name, text in lines.items())
