#!/bin/bash
{directives}
set -euo pipefail
cd {folder}
{port}
# One launcher a node. Near the time limit Slurm signals them; all ranks save, and each launcher exits
# with {stopped}. The first to do so must not take down those that are still writing.
status=0
srun {srun_options} \
    {launcher} || status=$?

# A signal during set-up gives another status: the next turn would get no further.
if [[ $status -eq {stopped} ]]; then
    scontrol requeue "$SLURM_JOB_ID"  # the same command resumes from the checkpoint
fi
exit "$status"
