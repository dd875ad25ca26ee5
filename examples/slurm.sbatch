#!/bin/bash
# From this folder, in an environment that has meshcore: sbatch slurm.sbatch [options of train.py]
# Start one task for each device. With GPUs, add a line such as: #SBATCH --gpus-per-node=2
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=10
set -euo pipefail

# There is no address, port or rank to export: meshcore reads Slurm's own variables.
srun meshcore doctor
srun python train.py "$@"
