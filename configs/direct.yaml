# yaml-language-server: $schema=schema.json
# Every tensor is its own allocation from the driver. Slow, but nothing is cached,
# which helps in tracing a memory fault.
allocator:
  kind: direct
