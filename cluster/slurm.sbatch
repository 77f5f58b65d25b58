#!/usr/bin/env bash
# A search across a SLURM allocation. With the project's environment active, and from a folder
# that all nodes see, pass it the arguments of `protoprop search`:
#   sbatch cluster/slurm.sbatch --space aoclevr --data data/ao_clevr
# Submitting it again resumes. On one node, skip this file: sbatch --wrap 'protoprop search ...'.
#SBATCH --job-name=protoprop
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --gpus-per-node=1
#SBATCH --mem=32G
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
# A token for this job alone. It reaches the nodes in srun's environment, never in a command line.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN
# A job's TMPDIR is often too long for Ray's sockets.
export RAY_TMPDIR=/tmp/ray-$SLURM_JOB_ID

# Jobs may share a node, so no port is left at its default.
port=$((10000 + SLURM_JOB_ID % 10000))
address=$SLURMD_NODENAME:$port
options=(--block --disable-usage-stats --object-store-memory=$((2 ** 30))
  --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}"
  --dashboard-agent-listen-port=0 --min-worker-port=0 --max-worker-port=0)
if ((${SLURM_MEM_PER_NODE:-0})); then
  options+=(--memory=$((SLURM_MEM_PER_NODE * 2 ** 20)))
fi

# A head asks cloud metadata services where it runs, unless its home describes the cluster.
mkdir -p "$RAY_TMPDIR" ~/.cache
echo '{}' > "$RAY_TMPDIR/ray_bootstrap_config.yaml"
ln -sf ~/.aws ~/.cache ~/.config "$RAY_TMPDIR"
HOME=$RAY_TMPDIR ray start --head --port="$port" --ray-client-server-port=$((port + 10000)) \
  --include-dashboard=false "${options[@]}" &

if ((others = SLURM_JOB_NUM_NODES - 1)); then
  srun --nodes="$others" --ntasks="$others" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    --exclude="$SLURMD_NODENAME" --no-kill --kill-on-bad-exit=0 \
    ray start --address="$address" "${options[@]}" &
fi

timeout 300 python - "$address" "$SLURM_JOB_NUM_NODES" <<'END' || echo "Not every node came up."
import sys, time, ray
ray.init(sys.argv[1])
while len(ray.nodes()) < int(sys.argv[2]):
    time.sleep(1)
END

# The search takes over this process, so SLURM's warning before the time limit stops it cleanly.
exec protoprop search --address "$address" "$@"
