/* The allocator behind TorchTPU's pin_memory() and non-blocking copies.
 *
 * This PJRT extension is newer than the CPU plugin and its header, so its layout is given here.
 */
#include "standin.h"

#include <stdlib.h>

enum { HOST_MEMORY_ALLOCATOR = 23 };

struct request {
  size_t struct_size;
  PJRT_Extension_Base *extension_start;
  PJRT_Client *client;
  size_t size;
  int numa_node;
  void *memory;
  void (*release)(void *memory, void *argument);
  void *argument;
};

static void release(void *memory, void *argument) { free(memory); }

static PJRT_Error *allocate(struct request *request) {
  request->release = release;
  request->argument = NULL;
  if (!posix_memalign(&request->memory, 64, request->size)) return NULL;
  return make_error(PJRT_Error_Code_RESOURCE_EXHAUSTED, "no host memory for %zu bytes", request->size);
}

void offer_pinned_memory(PJRT_Api *api) {
  static struct {
    PJRT_Extension_Base base;
    PJRT_Error *(*allocate)(struct request *);
  } extension = {{sizeof extension, (PJRT_Extension_Type)HOST_MEMORY_ALLOCATOR}, allocate};
  extension.base.next = api->extension_start;
  api->extension_start = &extension.base;
}
