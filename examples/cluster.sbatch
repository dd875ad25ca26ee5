#!/bin/bash
# From this folder, in an environment that has meshcore: sbatch cluster.sbatch FOLDER
#SBATCH --nodes=1-2
#SBATCH --ntasks-per-node=2
#SBATCH --time=60

export MESHCORE_WARN_AFTER=${MESHCORE_WARN_AFTER:-60}
export MESHCORE_ABORT_AFTER=${MESHCORE_ABORT_AFTER:-600}
srun meshcore run --report faults.jsonl cluster.py "$@"
code=$?

# srun gives 137 in place of 75 if the abort had to kill a frozen rank.
export TRIES=$((${TRIES:-0} + 1))
if [[ ($code == 75 || $code == 137) && $TRIES -lt 4 ]]; then
    unset SLURM_NTASKS SLURM_NPROCS  # The next job may get fewer nodes, and would inherit these.
    hosts=$(meshcore explain faults.jsonl --job "$SLURM_JOB_ID" --hosts)
    export BAD_HOSTS=$hosts${BAD_HOSTS:+,$BAD_HOSTS}
    sbatch --exclude="${BAD_HOSTS#,}" cluster.sbatch "$@"
fi
exit $code
