# yaml-language-server: $schema=schema.json
# A simulated machine that misbehaves, to test what a job does about it.
runtime: sim
sim:
  devices: 2
  jitter: 200us              # delays queued work at random, which brings out missing waits
  seed: 7
  faults:
    - function: aclrtMalloc
      nth: 50                # from the 50th call,
      count: 2               # for two calls (0 is for ever),
      code: 207001           # report that memory has run out
    - function: HcclAllReduce
      nth: 10
      delay: 2s              # one slow collective
