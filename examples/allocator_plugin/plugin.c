/* An allocator plug-in that takes every block from CANN, and counts them.
 *
 *   cc -shared -fPIC plugin.c -o libplugin.so -ldl
 *   npu-strategy run --config plugin.yaml train.py
 *
 * It needs no locks for one device, and no thought for streams: calls for a device come one at a
 * time with that device current, and a block is freed only after the work on it has run.
 */
#include <dlfcn.h>
#include <stdatomic.h>
#include <stddef.h>

enum { HUGE_PAGES_FIRST = 0 };

/* With CANN installed you can include <acl/acl.h> and link with -lascendcl instead. */
static int (*acl_malloc)(void** address, size_t size, int policy);
static int (*acl_free)(void* address);

static atomic_size_t live_bytes;

__attribute__((constructor)) static void find_cann(void) {
  void* cann = dlopen("libascendcl.so", RTLD_NOW);
  if (cann != NULL) {
    *(void**)&acl_malloc = dlsym(cann, "aclrtMalloc");
    *(void**)&acl_free = dlsym(cann, "aclrtFree");
  }
}

/* Returns 64-byte aligned device memory, or NULL if there is none. */
void* plugin_alloc(size_t size, int device, void* stream) {
  (void)device, (void)stream;
  void* address = NULL;
  if (acl_malloc == NULL || acl_malloc(&address, size, HUGE_PAGES_FIRST) != 0) {
    return NULL;
  }
  live_bytes += size;
  return address;
}

/* Gets the size, device and stream that the allocation got. */
void plugin_free(void* address, size_t size, int device, void* stream) {
  (void)device, (void)stream;
  acl_free(address);
  live_bytes -= size;
}

/* Not part of the interface: your program can call this through ctypes. */
size_t plugin_live_bytes(void) { return live_bytes; }
