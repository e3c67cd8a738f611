runtime: sim
allocator:
  kind: plugin
  library: ./libplugin.so
  alloc: plugin_alloc
  free: plugin_free
