#!/bin/sh
# A Lightning job under SLURM. It has been tried only by its variables: see docs/clusters.md.
#   sbatch slurm.sh train.py
# The script says as much, as in Trainer(accelerator="npu", devices=8, num_nodes=2).
# Add what your site needs to get the NPUs, such as --partition or --gres.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --exclusive
set -eu

# The self-test finds a broken NPU or network before the job has loaded anything.
srun npu-strategy selftest
srun npu-strategy run "$@"
