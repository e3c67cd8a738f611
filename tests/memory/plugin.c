/* The shipped example, with hooks that count and with ways to misbehave. */
#include "../../examples/allocator_plugin/plugin.c"

#include <stdbool.h>
#include <stdint.h>

int device_count, resets, peak_resets, nulls_to_return, mismatched_frees;
double last_fraction;
size_t skew, last_size;
void *forced_address, *last_address, *last_stream;
int last_device;

void* test_alloc(size_t size, int device, void* stream) {
  if (nulls_to_return > 0) {
    --nulls_to_return;
    return NULL;
  }
  if (forced_address != NULL) {
    return forced_address;
  }
  char* address = plugin_alloc(size, device, stream);
  last_size = size, last_device = device, last_stream = stream;
  return last_address = address == NULL ? NULL : address + skew;
}

void test_free(void* address, size_t size, int device, void* stream) {
  if (address == last_address) {
    mismatched_frees += size != last_size || device != last_device || stream != last_stream;
  }
  plugin_free((char*)address - skew, size, device, stream);
}

void test_init(int count) { device_count = count; }
void test_reset(bool check_error) { resets += check_error; }
void test_memory_fraction(double fraction, int device) { last_fraction = fraction + 0 * device; }
void test_reset_peak(int8_t device) { peak_resets += device >= 0; }

void* test_base_alloc(void* address, size_t* size) {
  *size += 1;
  return address;
}
