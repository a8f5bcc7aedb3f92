#!/usr/bin/env bash
# Shoal as a Slurm job, with ranks started by mpirun, which needs no PMIx plugin in Slurm.
#
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 mpirun.sbatch serve MODEL [flags]
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 mpirun.sbatch doctor [flags]
#
# A task is a rank. Ask for GPUs by node: --gpus-per-task hides a rank's peers from NCCL. The
# program is $SHOAL, or else build/bin/shoal under the folder of submission, or else on PATH.
#
#SBATCH --job-name=shoal
#SBATCH --exclusive
# A login node's limit on locked memory would cripple RDMA.
#SBATCH --propagate=NONE
# Open requests finish before the time limit.
#SBATCH --signal=B:TERM@60
set -euo pipefail

# Clients are on other hosts, and other jobs may hold any fixed port. Both need the cluster's keys.
export SHOAL_HTTP=${SHOAL_HTTP:-*:0}
export SHOAL_RPC=${SHOAL_RPC:-tcp://*:0}

export SHOAL_LAUNCHER=mpirun
PATH=$PWD/build/bin:$PATH exec "${SHOAL:-shoal}" "$@"
