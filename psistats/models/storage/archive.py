"""The file that a model is saved in: a ZIP archive of a JSON header and NumPy arrays."""

import contextlib
import io
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from psistats.models.data.outputs import SparseRows
from psistats.models.mpi.ranks import Ranks
from psistats.system.files import replacing

FORMAT, VERSION = "psistats.models", 3
Arrays = Mapping[str, Any]


def write(
    path: str | os.PathLike[str], header: dict[str, Any], shared: Arrays, own: Arrays, ranks: Ranks
) -> None:
    """Rank 0 writes its ``shared`` arrays, and every rank's ``own``, which have a row each."""
    header = {
        "format": FORMAT,
        "version": VERSION,
        **header,
        "shared_arrays": list(shared),
        "row_arrays": list(own),
        "shards": ranks.collect(len(own["Y"])),
    }
    with contextlib.ExitStack() as stack:
        archive = None
        if ranks.rank == 0:
            file = stack.enter_context(replacing(path))
            archive = stack.enter_context(zipfile.ZipFile(file, "w"))
            archive.writestr("header.json", json.dumps(header, indent=1))
            for name, array in shared.items():
                _add(archive, name, array)
        for rank in range(ranks.size):
            for name, array in own.items():
                received = ranks.fetch(array, rank)
                if archive:
                    _add(archive, f"shard{rank}/{name}", received)


def read(path: str | os.PathLike[str], ranks: Ranks) -> tuple[dict[str, Any], dict[str, Any]]:
    """The header, and the arrays with this rank's share of the rows."""
    with open(path, "rb") as file:
        with blame(path):
            archive = zipfile.ZipFile(file)
            header = json.loads(archive.read("header.json"))
            if header["format"] != FORMAT:
                raise ValueError(f"its format is {header['format']!r}")
            is_newer = header["version"] > VERSION
        if is_newer:
            raise ValueError(
                f"{path} was saved in format {header['version']} by a newer psistats, and this "
                f"version reads up to format {VERSION}. Upgrade psistats"
            )
        with blame(path):
            arrays = {name: _get(archive, name) for name in header["shared_arrays"]}
            pieces = _own_pieces(header["shards"], ranks)
            for name in header["row_arrays"]:
                parts = [_get(archive, f"shard{shard}/{name}")[cut] for shard, cut in pieces]
                if any(map(sparse.issparse, parts)):
                    arrays[name] = sparse.vstack(list(map(sparse.csr_array, parts)))
                else:
                    arrays[name] = np.concatenate(parts)
    return header, arrays


@contextlib.contextmanager
def blame(path: str | os.PathLike[str]) -> Iterator[None]:
    """Whatever goes wrong in making sense of a file is reported as damage to it."""
    try:
        yield
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        raise ValueError(
            f"{path} is damaged, or is not a saved psistats model ({type(error).__name__}: {error})"
        ) from error


def _own_pieces(shards: list[int], ranks: Ranks) -> list[tuple[int, slice]]:
    """As many ranks as saved get their own rows back. Any other number share them evenly."""
    if len(shards) == ranks.size:
        return [(ranks.rank, slice(None))]
    low, high = (sum(shards) * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
    starts = np.cumsum([0, *shards])
    return [
        (shard, slice(max(low - starts[shard], 0), high - starts[shard]))
        for shard in range(len(shards))
        if starts[shard] <= high and low <= starts[shard + 1]
    ]


def _add(archive: zipfile.ZipFile, name: str, array: Any) -> None:
    is_sparse = isinstance(array, SparseRows)
    with archive.open(name + (".npz" if is_sparse else ".npy"), "w", force_zip64=True) as member:
        if is_sparse:
            sparse.save_npz(member, array.matrix, compressed=False)
        else:
            np.save(member, array, allow_pickle=False)


def _get(archive: zipfile.ZipFile, name: str) -> Any:
    # Reading the member whole verifies its checksum before anything is parsed.
    if f"{name}.npz" in archive.namelist():
        return SparseRows(name, sparse.load_npz(io.BytesIO(archive.read(f"{name}.npz")))).matrix
    return np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)
