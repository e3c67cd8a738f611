# yaml-language-server: $schema=schema.json
# An allocator of your own, from a shared library with two C functions.
allocator:
  kind: plugin
  library: ./liballoc.so     # relative to this file; ~ and ${VARIABLES} are expanded
  alloc: my_alloc            # void *my_alloc(size_t size, int device, aclrtStream stream)
  free: my_free              # void my_free(void *ptr, size_t size, int device, aclrtStream stream)
