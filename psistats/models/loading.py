"""Rebuilds a model from its file."""

import os
from typing import Any

from psistats.expectations.rules import RuleSize
from psistats.inputs import Gaussian
from psistats.models import archive, encoding
from psistats.models.gplvm import SSGPLVM, BayesianGPLVM
from psistats.models.ranks import Ranks
from psistats.models.regression import SparseGPRegression
from psistats.psicomp import PSICOMP

_MODELS = {model._saved_as: model for model in (BayesianGPLVM, SSGPLVM, SparseGPRegression)}
_NAMES = "input_names", "output_names", "covariate_names"


def load(path: str | os.PathLike[str], backend: str | PSICOMP = "auto", comm: Any = None) -> Any:
    """The model that ``save`` wrote to ``path``. Nothing in the file is run as code.

    With ``comm``, every rank reads its share of the rows: the share that it saved if there are as
    many ranks as then, and otherwise an even one. The saved quadrature rule and tolerance are
    used, unless ``backend`` is a `psistats.PSICOMP` that sets its own.
    """
    ranks = Ranks(comm)
    with ranks.together():
        header, arrays = archive.read(path, ranks)
        with archive.blame(path):
            build = _MODELS[header["model"]]
            if header["version"] == 1:
                header.update(dict.fromkeys(_NAMES), rule={"nodes": header["nodes"]}, seed=0)
            rule = encoding.decode_rule(header["rule"])
            seed, names = int(header["seed"]), [header[key] for key in _NAMES]
            prior = None
            if "prior_mean" in arrays:
                prior = Gaussian(arrays.pop("prior_mean"), arrays.pop("prior_variance"))
            arguments = {"kernel": encoding.decode_kernel(header["kernel"]), **header["arguments"]}
            masks = {
                tuple(key): arrays.pop(f"constraint{number}")
                for number, key in enumerate(header["constraints"])
            }
        if not isinstance(backend, PSICOMP):
            backend = PSICOMP(backend, cache=False)
        if rule != RuleSize() and not encoding.encode_rule(backend):
            backend = backend._with(rule=rule)
    model = build._from_saved(prior, **arrays, **arguments, backend=backend, comm=comm)
    with ranks.together(), archive.blame(path):
        encoding.apply_constraints(model, masks)
    model._input_names, model._data.names, model._data.covariate_names = names
    model._seed = seed
    return model
