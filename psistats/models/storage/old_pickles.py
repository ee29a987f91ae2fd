"""Opens models and their parts that were pickled in versions 1 and 2.

Those pickles name internal classes in modules that no longer exist. Importing this file registers
stand-ins for those modules, and `upgrade` turns what they collect into a present-day state.
"""

import sys
import types
from typing import Any

import numpy as np

from psistats.models.adapter import parts
from psistats.models.adapter.constraints import (
    FIXED,
    Positive,
    from_plain,
    set_constraints,
    to_plain,
)
from psistats.models.adapter.runs import Run
from psistats.models.storage import pickles

_OLD_ATTRIBUTES = """
    X Z kern likelihood _accepted _bound _covariate_spread _data _deviations _given
    _has_certain_inputs _input_names _inputs _is_fitting _jitter _latent _own_size _pi _pooled
    _prior _psicomp _ranks _seed _skips_quadrature _spread
"""


class _Record:
    """Stands in for any class, and keeps an object's attributes."""


class _Fields(tuple[Any, ...]):
    """Stands in for any named tuple."""

    def __new__(cls, *fields: Any) -> "_Fields":
        return super().__new__(cls, fields)


def _parameter(name: str, values: Any, constraints: dict[Any, Any]) -> parts.Parameter:
    plain = {to_plain(key): places for key, places in constraints.items()}
    return parts.from_state({"name": name, "values": values, "constraints": plain})


class _Array(np.ndarray[Any, Any]):
    """Becomes the present-day parameter once it has been given its state of version 1."""

    def __setstate__(self: Any, state: Any) -> None:
        of_array, old = state
        super().__setstate__(of_array)
        twin = parts.Parameter(old["_name"], self)
        self.__class__ = parts.Parameter
        vars(self).update(vars(twin), _original_=self)
        self.__init__(old["_name"], self)
        if old.get("_parent_") is None:  # Otherwise the model holds the constraints.
            set_constraints(self, _constraints_of(old))


def _constraints_of(old: dict[str, Any]) -> dict[Any, Any]:
    constraints = old["_index_operations"]["constraints"].items()
    return {from_plain(to_plain(key)): places for key, places in constraints}


class _Group(_Record):
    """Becomes the present-day group once it has been given its state."""

    is_latent = False

    def __setstate__(self: Any, old: dict[str, Any]) -> None:
        kind = parts.LatentSpace if self.is_latent else parts.Group
        self.__class__, self._in_init_ = (
            parts.KernelParameters if "_template" in old else kind,
            True,
        )
        if "_template" in old:
            self.__init__(old["_template"], *old["parameters"], name=old["_name"])
        else:
            self.__init__(old["_name"], *old["parameters"])
        vars(self).update(parts.users_attributes(old), _in_init_=False)
        self.initialize_parameter()


class _LatentSpace(_Group):
    is_latent = True


class _MinibatchRun(_Record):
    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        values, constraints = state.pop("_ending")
        free = values.copy()
        for constraint, places in constraints.items():
            if constraint != FIXED:
                free[places] = constraint.finv(values[places])
        self.__class__ = Run
        vars(self).update(state, x_opt=np.delete(free, constraints.get(FIXED, [])))


_GROUPS = {"Group": _Group, "LatentSpace": _LatentSpace, "KernelParameters": _Group}
_STAND_INS: dict[str, dict[str, Any]] = {
    "bound": {"Bound": _Fields},
    "kernel_parameters": _GROUPS,
    "lbfgs": {"Lbfgs": Run},
    "minibatch": {"MinibatchRun": _MinibatchRun},
    "observations": {"Known": _Fields, "Observations": _Record, "Totals": _Fields},
    "outputs": {"SparseRows": _Record},
    "parameters": {"Parameter": _Array, "_parameter": _parameter, "Positive": Positive},
    "priors": {"Prior": _Fields},
    "ranks": {"Ranks": _Record},
    "streaming": {"Sums": _Fields},
}
_STAND_INS["parameters"].update(_GROUPS)
for _name, _members in _STAND_INS.items():
    _module = sys.modules[f"psistats.models.{_name}"] = types.ModuleType(f"psistats.models.{_name}")
    vars(_module).update(_members)


def upgrade(old: dict[str, Any]) -> dict[str, Any]:
    """The state that a pickle of today would have, from a model's attributes in an old one."""
    data, measured = vars(old["_data"]), old.get("_given") or old.get("_inputs")
    covariates, noise_scale = data.get("known", (None, None))
    prior = None if measured else {"pi": old.get("_pi")}
    if "_prior" in old:
        prior = dict(zip(("mean", "variance", "pi"), old["_prior"], strict=True))
    known = parts.PARAMZ_ATTRIBUTES.union(_OLD_ATTRIBUTES.split())
    known -= {"optimization_runs", "preferred_optimizer"}
    state = {
        "Y": getattr(data["Y"], "matrix", data["Y"]),
        "offset": data["offset"],
        "output_names": data.get("names"),
        "side": {
            "covariates": covariates,
            "noise_scale": noise_scale,
            "covariate_names": data.get("covariate_names"),
        },
        "ranks": None,
        "prior": prior,
        "measured": measured and measured.arrays(),
        "input_names": old.get("_input_names"),
        "columns": (measured or old["X"]).mean.shape[1],
        "psicomp": old["_psicomp"],
        "jitter": {"given": old["_jitter"], "version": 1},
        "name": old["_name"],
        "seed": old.get("_seed", 0),
        "updates": old["_update_on"],
        "parts": list(old["parameters"]),
        "constraints": _constraints_of(old),
    }
    return {name: value for name, value in old.items() if name not in known} | {pickles.KEY: state}
