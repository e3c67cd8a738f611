# Four simulated Atlas A2 devices.
runtime: sim
sim:
  devices: 4
  memory: 8GiB
  chip: Ascend910B2
