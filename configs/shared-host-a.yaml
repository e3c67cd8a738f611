# yaml-language-server: $schema=schema.json
# The first of two jobs on a server with eight NPUs; shared-host-b.yaml is the other.
# Each needs its own devices and its own ports.
devices: 0-3
hccl:
  host_ports: 61000-61049    # or auto
  device_ports: 62000-62049
accelerate:                  # applied by npu-strategy launch only
  main_process_port: 29500
