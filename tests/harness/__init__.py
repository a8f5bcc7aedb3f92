"""Runs Shoal's programs for the tests, as a user would."""

from harness.cluster import Cluster, failed_start, launch, serve
from harness.data import SMOLLM2, hub_model, shared_data
from harness.programs import BUILD_DIR, LONG, ROOT, has_gpu, mpirun, program, run, shoal, wait_until

__all__ = [
    "BUILD_DIR",
    "LONG",
    "ROOT",
    "SMOLLM2",
    "Cluster",
    "failed_start",
    "has_gpu",
    "hub_model",
    "launch",
    "mpirun",
    "program",
    "run",
    "serve",
    "shared_data",
    "shoal",
    "wait_until",
]
