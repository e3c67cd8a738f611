# yaml-language-server: $schema=schema.json
# Reserves the job's memory at the start, so that a neighbour on the device cannot take it later.
allocator:
  kind: arena
  limit: 24GiB               # for each device; an arena needs it (GB is read as GiB)
