# yaml-language-server: $schema=schema.json
# Two servers with eight NPUs each. On the second, add: --set accelerate.machine_rank=1
devices: 8
hccl:
  interface: eth0            # leave it out to take the one that routes to the first host
  connect_timeout: 10min     # ranks may start this far apart
  exec_timeout: 1h
  buffer_size: 200MiB        # each communicator takes twice this on each device
  deterministic: no
accelerate:                  # applied by npu-strategy launch only
  mixed_precision: bf16
  num_machines: 2
  num_processes: 16
  machine_rank: 0
  main_process_ip: 192.0.2.10
  main_process_port: 29500
