# Every section, in spellings that version 1 of the format takes.
Version: 1
runtime: SIM
devices: npu:3, npu:1
allocator:
  limit: 80 %
  maxSplitSizeMb: 0.5GB
  garbage-collection-threshold: .8
  roundup_power2_divisions: {256: 1, '>': 8}
  pinned_mem_register: On
comm: copy
hccl:
  connect_timeout: 1h 30min
  exec_timeout: never
  deterministic: no
  host_ports: [60050 - 60100, 60000]
sim:
  devices: 08
  memory: “2 GB”
  chip: 910b4-1
  seed: 1e3
  faults:
    - &slow {function: aclrtMemcpy, nth: 1_000, delay: 1ms}
    - {<<: *slow, function: aclrtMalloc, count: 2.0}
accelerate:
  mixed_precision: no
  same_network: "1"
  fsdp_config: {fsdp_version: 2, FSDP_Offload_Params: off, name: '2', rate: 1e-2, mode: y}
