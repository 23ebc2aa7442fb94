#!/bin/bash
# Runs each rank under a sidecar, which reports to a monitor on the job's first node:
#   sbatch --nodes 4 --ntasks-per-node 8 deploy/slurm/job.sbatch python train.py
#
# The monitor's ports are fixed, so its node must not be shared.
#SBATCH --exclusive
#SBATCH --ntasks-per-node=1
set -euo pipefail

# On a file system that all the nodes share. History and incidents stay here after the job.
folder="$SLURM_SUBMIT_DIR/heartbeat-$SLURM_JOB_ID"
(umask 077 && mkdir -p "$folder" && od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$folder/token")

export HEARTBEAT_TOKEN_FILE="$folder/token" HEARTBEAT_STATE_DIR="$folder/ranks" HEARTBEAT_GROUP="job-$SLURM_JOB_ID"
export HEARTBEAT_REPORT_TO="$HOSTNAME:7410" HEARTBEAT_LISTEN=127.0.0.1:0 HEARTBEAT_HTTP=127.0.0.1:0
export HEARTBEAT_LOCKSTEP="${HEARTBEAT_LOCKSTEP:-1}" # 0 for tasks that do not wait for each other.

heartbeat monitor --accept --listen 0.0.0.0:7410 --http 0.0.0.0:7510 --state-dir "$folder/monitor" &
monitor=$!
echo "Status: heartbeat status --server $HOSTNAME:7410 --token-file $HEARTBEAT_TOKEN_FILE"

# should_stop() turns true 5 min before the time limit, or for the last fifth of a short job. Slurm's --signal
# would drain a short job as it starts. The ranks get 3/5 of that notice for a checkpoint.
seconds() { squeue -hj "$SLURM_JOB_ID" -o "$1" | awk -F'[-:]' '/^[0-9]/ { print $NF + 60 * $(NF-1) + (NF > 2 ? 3600 * $(NF-2) : 0) + (NF > 3) * 86400 * $1 }' || true; }
limit=$(seconds %l)
notice=$((${limit:-1500} < 1500 ? limit / 5 : 300))
drain() { heartbeat shutdown --server 127.0.0.1:7410 --group "$HEARTBEAT_GROUP" --grace "$((notice * 3 / 5))s" || true; }
{
  while left=$(seconds %L) && ((${left:=86400} > notice)); do sleep $((left - notice < 60 ? left - notice : 60)); done
  drain
} &
trap 'kill $(jobs -p) 2>/dev/null || true; wait "$monitor" || true' EXIT
trap drain USR1 # scancel --batch --signal USR1 JOBID drains it at once.

# Give each further step a --group of its own.
srun --kill-on-bad-exit=1 heartbeat run -- "$@" &
ranks=$!

# A trapped signal ends `wait` early. The last `wait` gives the ranks' exit code.
while kill -0 "$ranks" 2>/dev/null; do wait "$ranks" || true; done
wait "$ranks"
