#!/bin/sh
# A job under torchrun that outlives the loss of a host. Run the same line on every host:
#   HOSTS=2 NPUS=8 FIRST_HOST=node-a sh torchrun.sh train.py
# When a host fails, the others start their ranks again and wait for it, or for one in its place.
# The script resumes from its last checkpoint, if it finds one. The first host must stay.
set -eu

# With a config, even an empty one, a difference between the hosts is an error and not a warning.
export NPU_STRATEGY_CONFIG="${NPU_STRATEGY_CONFIG:-"{}"}"
# Otherwise a torchrun that is started anew waits for the address of a store, which the surviving
# first host announces only once. This can go when it does so in every round:
# https://github.com/pytorch/pytorch/blob/main/torch/distributed/elastic/rendezvous/dynamic_rendezvous.py
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

exec torchrun \
  --nnodes "$HOSTS" \
  --nproc-per-node "$NPUS" \
  --rdzv-backend c10d \
  --rdzv-endpoint "$FIRST_HOST:${PORT:-29400}" \
  --max-restarts 3 \
  "$@"
