# yaml-language-server: $schema=schema.json
# torch_npu's own allocator, which keeps freed blocks for reuse. This is the default.
allocator:
  kind: caching
  limit: 90%                 # of each device; or a size, such as 48GiB (GB is read as GiB)
  # Any key of PYTORCH_NPU_ALLOC_CONF can stand here. These two fight fragmentation:
  max_split_size_mb: 512
  garbage_collection_threshold: 0.8
  # So does this one, where tensor sizes vary from step to step. It excludes the two above.
  # expandable_segments: true
