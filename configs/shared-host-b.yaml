# yaml-language-server: $schema=schema.json
# The second of two jobs on a server with eight NPUs; shared-host-a.yaml is the other.
devices: 4-7                 # these become npu:0 to npu:3
hccl:
  host_ports: 61050-61099
  device_ports: 62050-62099
accelerate:                  # applied by npu-strategy launch only
  main_process_port: 29501
