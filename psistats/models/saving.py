"""Takes a model apart for its file."""

import itertools
import os
from typing import Any

import numpy as np

from psistats.models import archive, encoding
from psistats.models.parameters import spans


def write(model: Any, path: str | os.PathLike[str]) -> None:
    """All ranks call it, on a model that has been evaluated."""
    rows = model._rows()
    own = {"Y": model._data.Y, "X": rows.mean, "X_variance": rows.variance}
    if rows.probability is not None:
        own["binary_prob"] = rows.probability
    if model._prior and model._prior.is_by_row:
        own.update(prior_mean=model._prior.mean, prior_variance=model._prior.variance)
    own.update(
        (name, each) for name, each in model._data.known._asdict().items() if each is not None
    )
    shared = {"Z": model.Z.values}
    masks = encoding.encode_constraints(model)
    constraints = list(dict.fromkeys(itertools.chain(*model._ranks.collect(list(masks)))))
    parameters = list(spans(model))
    for number, key in enumerate(constraints):
        path_in_model, parameter, _ = parameters[key[0]]
        arrays = own if path_in_model.startswith("X.") else shared
        arrays[f"constraint{number}"] = masks.get(key, np.zeros(parameter.shape, bool))
    header = {
        "model": model._saved_as,
        "kernel": encoding.encode_kernel(model.kern.to_kernel(), model.Z.shape[1]),
        "arguments": model._saved_arguments(),
        "rule": encoding.encode_rule(model._psicomp),
        "input_names": model._input_names,
        "output_names": model._data.names,
        "covariate_names": model._data.covariate_names,
        "constraints": constraints,
        "seed": model._seed,
    }
    archive.write(path, header, shared, own, model._ranks)
