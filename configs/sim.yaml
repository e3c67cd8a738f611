# yaml-language-server: $schema=schema.json
# No hardware: two of four simulated devices, with a memory limit.
runtime: sim
devices: [3, 1]              # order is not kept: device 1 becomes npu:0, and device 3 npu:1
allocator:
  limit: 6GiB
comm:
  transport: auto            # or hccl, or copy
sim:
  devices: 4
  memory: 8GiB
  chip: Ascend910B2
