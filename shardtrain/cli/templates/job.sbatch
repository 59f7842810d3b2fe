#!/bin/bash
{directives}
set -euo pipefail
cd {folder}

mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port={port}
launcher=({launcher})

# One launcher a node. Near the time limit Slurm signals them; all ranks save, and each launcher exits
# with {stopped}. The first to do so must not take down those that are still writing.
status=0
srun {srun_options} \
    bash -c 'exec "$@" --node-rank "$SLURM_NODEID"' shardtrain \
    "${{launcher[@]}}" --rendezvous "${{hosts[0]}}:$port" || status=$?

if [[ $status -eq {stopped} ]]; then
    scontrol requeue "$SLURM_JOB_ID"  # the same command resumes from the checkpoint
fi
exit "$status"
