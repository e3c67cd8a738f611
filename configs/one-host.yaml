# yaml-language-server: $schema=schema.json
# All the NPUs of one server, training in bfloat16.
devices: all
hccl:
  exec_timeout: 30min        # how long a collective waits for a slow rank
accelerate:                  # applied by npu-strategy launch only
  mixed_precision: bf16
