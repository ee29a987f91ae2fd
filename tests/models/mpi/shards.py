"""The data of the MPI tests, and how it is shared out."""

import numpy as np

from tests.models.problems import arrays

DATA = {"complete": arrays(rows=41), "gaps": arrays(rows=41, gaps=0.1), "two rows": arrays(rows=2)}
# The first rank sees no gaps, so alone it would group the columns wrongly.
DATA["gaps"][0][:12] = np.nan_to_num(DATA["gaps"][0][:12])


def shard(count, rank, size):
    """Uneven shares. Of two rows over three ranks, rank 0 gets none."""
    edges = [0, 0, 1, 2] if (count, size) == (2, 3) else count * np.arange(size + 1) ** 2 // size**2
    return slice(edges[rank], edges[rank + 1])
