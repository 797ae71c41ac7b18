#!/usr/bin/env bash
# gpu.sh PREFIX [DEVICE]: checks and times all-reduce on one GPU, with the tree in PREFIX.
set -euo pipefail
anyccl=${1:?give the folder that make install filled}/bin/anyccl
gpu=${2:-cuda}
export NCCL_SOCKET_IFNAME=lo

bench() {
  echo "# anyccl bench all-reduce $*"
  "$anyccl" bench all-reduce "$@"
}

for transport in shm tcp; do
  bench -n 4 --devices "$gpu,$gpu,cpu,cpu" --transports $transport -e 1G -f 8 -d f32,bf16 --iters 2 -w 0
done
# On NVIDIA, the peers command times two ranks.
if [ "$gpu" != cuda ]; then
  two=(-n 2 --devices "$gpu" -e 256M -f 32 --out-of-place --rounds 5)
  bench "${two[@]}"
  bench "${two[@]}" --threads
  echo "# Through host memory:"
  ANYCCL_P2P_DISABLE=1 bench "${two[@]}" --threads
fi
