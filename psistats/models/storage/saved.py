"""What a saved model holds. `archive` knows how that is laid out in the file."""

import itertools
import os
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays.labels import Names
from psistats.expectations.rules import RuleSize
from psistats.inputs import Gaussian
from psistats.models.dynamics.kernel import Dynamics
from psistats.models.dynamics.prior import TimeLatent, TimePrior
from psistats.models.dynamics.timeline import Clock, Timeline
from psistats.models.inference.jitter import JitterRule
from psistats.models.inference.objective import Evaluation, Objective
from psistats.models.mpi.ranks import Ranks
from psistats.models.storage import archive, encoding
from psistats.psicomp import PSICOMP, as_psicomp, with_options

Masks = dict[tuple[Any, ...], Any]  # Each key starts with the position of the masked parameter.


class SavedModel(NamedTuple):
    kind: str  # the name of its class
    arguments: dict[str, Any]  # for the constructor
    prior: Gaussian | None
    masks: Masks
    seed: int
    input_names: Names
    output_names: Names
    covariate_names: Names

    def named(self, objective: Objective) -> Objective:
        """Gives the columns of a newly built objective their saved names."""
        data = objective.data
        data.names = self.output_names
        data.side = data.side._replace(covariate_names=self.covariate_names)
        return replace(objective, latent=replace(objective.latent, names=self.input_names))


def write(path: str | os.PathLike[str], kind: str, at: Evaluation, masks: Masks, seed: int) -> None:
    """Saves a model of this ``kind`` as it is ``at`` an evaluation. All ranks call it."""
    objective, parameters = at.objective, at.parameters
    data, prior = objective.data, objective.latent.prior
    rows = parameters.rows or objective.latent.marginals(parameters)
    kernel = objective.template.at(parameters.theta)
    by_row = {"Y": data.Y, "X": rows.mean}
    by_row.update(X_variance=rows.variance, binary_prob=rows.probability)
    if prior and prior.is_by_row:
        by_row.update(prior_mean=prior.mean, prior_variance=prior.variance)
    by_row.update(covariates=data.side.covariates, noise_scale=data.side.noise_scale)
    time = None
    if isinstance(latent := objective.latent, TimeLatent) and parameters.dynamics is not None:
        by_row.update(times=latent.timeline.times, sequences=latent.timeline.sequences)
        time = {
            "labels": latent.timeline.labels,
            "clock": latent.timeline.clock,
            "dynamics": latent.dynamics,
            "parameters": parameters.dynamics.tolist(),
        }
    own = {name: array for name, array in by_row.items() if array is not None}
    shared = {"Z": parameters.Z}
    constraints = list(dict.fromkeys(itertools.chain(*data.ranks.collect(list(masks)))))
    for number, key in enumerate(constraints):
        if parameters.rows and key[0] < len(rows.arrays()):
            own[f"constraint{number}"] = masks.get(key, np.zeros(rows.mean.shape, bool))
        elif data.ranks.rank == 0:
            shared[f"constraint{number}"] = masks[key]
    arguments = {
        "noise_variance": parameters.noise.squeeze().tolist(),
        "per_column_noise": parameters.noise.size > 1,
        "center": bool(data.offset.any()),
        "jitter": objective.jitter.given,
    }
    if not objective.latent.measured:
        arguments["input_dim"] = rows.mean.shape[1]
    if prior and prior.pi is not None:
        arguments["pi"] = prior.pi.tolist()
    header = {
        "model": kind,
        "kernel": encoding.encode_kernel(kernel, parameters.Z.shape[1]),
        "arguments": arguments,
        "rule": encoding.encode_rule(objective.psicomp),
        "input_names": objective.latent.names,
        "output_names": data.names,
        "covariate_names": data.side.covariate_names,
        "constraints": constraints,
        "seed": seed,
        "jitter_rule": objective.jitter.version,
        "time": time,
    }
    archive.write(path, header, shared, own, data.ranks)


def read(path: str | os.PathLike[str], backend: str | PSICOMP, ranks: Ranks) -> SavedModel:
    """The model in a file of any version, with this rank's share of its rows."""
    header, arrays = archive.read(path, ranks)
    if header.get("time") and ranks.size not in (1, len(header["shards"])):
        arrays = _whole_sequences(path, ranks)
    names = "input_names", "output_names", "covariate_names"
    psicomp = as_psicomp(backend)
    with archive.blame(path):
        if header["version"] == 1:
            header.update(dict.fromkeys(names), rule={"nodes": header["nodes"]}, seed=0)
        if (version := header["jitter_rule"] if header["version"] > 2 else 1) not in (1, 2):
            raise ValueError(f"its jitter rule is {version!r}")
        jitter = JitterRule(header["arguments"].get("jitter"), version)
        rule = encoding.decode_rule(header["rule"])
        if rule != RuleSize() and not encoding.encode_rule(psicomp):
            psicomp = with_options(psicomp, rule=rule)
        prior = None
        if "prior_mean" in arrays:
            prior = Gaussian(arrays.pop("prior_mean"), arrays.pop("prior_variance"))
        if time := header.get("time"):
            of_rows = arrays.pop("times"), arrays.pop("sequences").astype(np.intp)
            timeline = Timeline(*of_rows, time["labels"], Clock(*time["clock"]))
            arrays["times"] = TimePrior(
                timeline, Dynamics(*time["dynamics"]), np.array(time["parameters"], float)
            )
        keys = enumerate(header["constraints"])
        masks = {tuple(key): arrays.pop(f"constraint{number}") for number, key in keys}
        kernel = encoding.decode_kernel(header["kernel"])
        arguments = {
            **arrays,
            **header["arguments"],
            "kernel": kernel,
            "backend": psicomp,
            "jitter": jitter,
        }
        columns = {key: header[key] for key in names}
        return SavedModel(header["model"], arguments, prior, masks, int(header["seed"]), **columns)


def _whole_sequences(path: str | os.PathLike[str], ranks: Ranks) -> dict[str, Any]:
    """The arrays, with the sequences shared out so that each rank has about as many rows."""
    header, arrays = archive.read(path, Ranks())
    sequences = arrays["sequences"].astype(np.intp)
    counts = np.bincount(sequences)
    owners = (2 * np.cumsum(counts) - counts) * ranks.size // (2 * len(sequences))
    own = np.flatnonzero(owners[sequences] == ranks.rank)
    return arrays | {name: arrays[name][own] for name in header["row_arrays"]}
