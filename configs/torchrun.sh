#!/bin/sh
# A job under torchrun that outlives the loss of a host. Run the same line on every host:
#   HOSTS=2 NPUS=8 FIRST_HOST=node-a sh torchrun.sh train.py
# When a host fails, the others start their ranks again and wait for it, or for one in its place.
# The script resumes from its last checkpoint, if it finds one. The first host must stay.
# Give FIRST_HOST as an address if the hosts cannot look up each other's names.
# Give each job that shares the first host a PORT of its own.
set -eu

# With a config, even an empty one, a difference between the hosts is an error and not a warning.
export NPU_STRATEGY_CONFIG="${NPU_STRATEGY_CONFIG:-"{}"}"
# Otherwise a torchrun that is started anew waits for the address of a store, which the surviving
# first host announces only once. This can go when it does so in every round:
# https://github.com/pytorch/pytorch/blob/main/torch/distributed/elastic/rendezvous/dynamic_rendezvous.py
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

PORT="${PORT:-29400}" by_name=
case "$FIRST_HOST" in
  *:*) endpoint="[$FIRST_HOST]:$PORT" ;;
  *[!0-9.]*) endpoint="$FIRST_HOST:$PORT" by_name=1 ;;
  *) endpoint="$FIRST_HOST:$PORT" ;;
esac
# torchrun knows its own host only by name, so it would neither see that an address is its own nor
# give the others one that they can reach. Connecting a UDP socket finds ours, and sends nothing.
if [ -z "$by_name" ]; then
  own=$(python3 -c '
import socket, sys
family, kind, _, _, first = socket.getaddrinfo(sys.argv[1], 1, type=socket.SOCK_DGRAM)[0]
route = socket.socket(family, kind)
route.connect(first)
own = route.getsockname()[0]
print(sys.argv[1] if own == first[0] else own)' "$FIRST_HOST")
  [ "$own" != "$FIRST_HOST" ] || endpoint="localhost:$PORT"
  set -- --local-addr "$own" "$@"
fi

# Without `read_timeout`, a host would give up if the first starts a minute after it.
exec torchrun \
  --nnodes "$HOSTS" \
  --nproc-per-node "$NPUS" \
  --rdzv-backend c10d \
  --rdzv-endpoint "$endpoint" \
  --rdzv-conf read_timeout=600,join_timeout=1800 \
  --max-restarts 3 \
  "$@"
