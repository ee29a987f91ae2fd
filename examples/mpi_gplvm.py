"""A Bayesian GPLVM whose rows are shared among MPI ranks, with a checkpoint to resume from.

OMP_NUM_THREADS=1 mpiexec -n 2 python examples/mpi_gplvm.py
"""

import argparse
from pathlib import Path

import numpy as np
from mpi4py import MPI

from psistats.models import BayesianGPLVM, load

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--iterations", type=int, default=150)
arguments = parser.parse_args()

CHECKPOINT = Path("mpi_gplvm.npz")


def own_rows(rank):
    """1,000 noisy points on a curved sheet in 12 dimensions, a tenth of the values missing."""
    mixing = np.random.default_rng(0).normal(size=(2, 12))
    rng = np.random.default_rng(1 + rank)
    Y = np.tanh(rng.normal(size=(1000, 2)) @ mixing / 2) + 0.05 * rng.normal(size=(1000, 12))
    return np.where(rng.random(Y.shape) < 0.1, np.nan, Y)


comm = MPI.COMM_WORLD
if comm.bcast(CHECKPOINT.exists()):
    model = load(CHECKPOINT, comm=comm)
else:
    model = BayesianGPLVM(own_rows(comm.rank), input_dim=4, num_inducing=20, comm=comm, seed=0)
model.optimize(max_iters=arguments.iterations, messages=True, checkpoint=CHECKPOINT)
if comm.rank == 0:
    print("relevance:", model.relevance().round(3))
    print("noise deviation:", np.sqrt(model.likelihood.variance[0]).round(3))
