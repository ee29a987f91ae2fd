"""`PSICOMP` under the names and constructor arguments of GPy's own classes.

Pickled models name these classes, so they must stay importable from this module.
"""

from psistats.arrays import as_count
from psistats.expectations.rules import RuleSize
from psistats.psicomp import PSICOMP


class PSICOMP_RBF(PSICOMP):
    """Stands in for GPy's class of this name.

    Rows are always taken in blocks, so ``chunk_size`` has no effect. ``n_threads`` is the number
    of threads, and defaults to all cores.
    """

    def __init__(
        self, chunk_size: int | None = None, n_threads: int | None = None, *, backend: str = "auto"
    ) -> None:
        if chunk_size is not None:
            as_count("chunk_size", chunk_size)
        super().__init__(backend, None if n_threads is None else as_count("n_threads", n_threads))


class PSICOMP_Linear(PSICOMP_RBF):
    """Stands in for GPy's class of this name, with the arguments of `PSICOMP_RBF`."""


class PSICOMP_RBF_GPU(PSICOMP):
    """Stands in for GPy's class of this name. Here "auto" is the first GPU backend that works.

    The grid is sized to the device and the problem, so ``threadnum`` and ``blocknum`` have no
    effect. With ``GPU_direct`` the results stay on the device. The GPU starts on the first call.
    """

    def __init__(
        self,
        threadnum: int | None = None,
        blocknum: int | None = None,
        GPU_direct: bool = False,
        *,
        backend: str = "auto",
        device: int | None = None,
    ) -> None:
        for name, value in ("threadnum", threadnum), ("blocknum", blocknum):
            if value is not None:
                as_count(name, value)
        super().__init__(backend, device=device, GPU_direct=GPU_direct)
        self._engine = self._engine.with_options(gpu_only=backend == "auto")


class PSICOMP_SSRBF_GPU(PSICOMP_RBF_GPU):
    """Stands in for GPy's class of this name. Either class takes either form of input."""


class PSICOMP_GH(PSICOMP):
    """Stands in for GPy's class of this name. Kernels that have a closed form still get it.

    Others get a grid of ``degree`` nodes in each dimension, or Sobol nodes where that grid would
    pass 4,096 nodes. Kernel values are never stored, so ``cache_K`` has no effect.
    """

    def __init__(self, degree: int = 11, cache_K: bool = True, *, backend: str = "auto") -> None:
        super().__init__(backend)
        self._engine = self._engine.with_options(rule=RuleSize(degree=as_count("degree", degree)))
