"""Rebuilds a model from its file."""

import os
from typing import Any

from psistats.models import archive, encoding
from psistats.models.gplvm import SSGPLVM, BayesianGPLVM
from psistats.models.ranks import Ranks
from psistats.models.regression import SparseGPRegression
from psistats.psicomp import PSICOMP

_MODELS = {model._saved_as: model for model in (BayesianGPLVM, SSGPLVM, SparseGPRegression)}


def load(path: str | os.PathLike[str], backend: str | PSICOMP = "auto", comm: Any = None) -> Any:
    """The model that ``save`` wrote to ``path``. Nothing in the file is run as code.

    With ``comm``, every rank reads its share of the rows: the share that it saved if there are as
    many ranks as then, and otherwise an even one.
    """
    ranks = Ranks(comm)
    with ranks.together():
        header, arrays = archive.read(path, ranks)
        with archive.blame(path):
            build, nodes = _MODELS[header["model"]], header["nodes"]
            arguments = {"kernel": encoding.decode_kernel(header["kernel"]), **header["arguments"]}
            masks = {
                tuple(key): arrays.pop(f"constraint{number}")
                for number, key in enumerate(header["constraints"])
            }
        if not isinstance(backend, PSICOMP):
            backend = PSICOMP(backend, cache=False, nodes=nodes)
    model = build(**arrays, **arguments, backend=backend, comm=comm)
    with ranks.together(), archive.blame(path):
        encoding.apply_constraints(model, masks)
    return model
