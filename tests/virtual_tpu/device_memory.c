/* Device memory, for hosts that set VIRTUAL_TPU_MEMORY_MIB. The CPU plugin keeps no account of it.
 *
 * What is in use is the growth of the process's heap since the device opened, so it counts CPU
 * tensors too. Only copying a tensor larger than the whole device runs out of memory.
 */
#include "standin.h"

#include <malloc.h>
#include <string.h>

static const PJRT_Api *cpu;
static int64_t limit, at_start, peak;

static int64_t heap_bytes(void) {
  struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

static int64_t bytes_in_use(void) {
  int64_t used = heap_bytes() - at_start;
  if (used > peak) peak = used;
  return used > 0 ? used : 0;
}

static PJRT_Error *memory_stats(PJRT_Device_MemoryStats_Args *args) {
  /* A newer caller has fields that our header lacks, and does not clear them itself. */
  memset(&args->bytes_in_use, 0, (char *)args + args->struct_size - (char *)&args->bytes_in_use);
  args->bytes_in_use = bytes_in_use();
  args->peak_bytes_in_use = peak;
  args->bytes_limit = limit;
  args->peak_bytes_in_use_is_set = args->bytes_limit_is_set = true;
  return NULL;
}

static PJRT_Error *copy_to_device(PJRT_Client_BufferFromHostBuffer_Args *args) {
  double mebibytes = 4.0 / (1 << 20); /* As if every element were a float32. */
  for (size_t axis = 0; axis < args->num_dims; axis++) mebibytes *= args->dims[axis];
  if (mebibytes <= limit >> 20) return cpu->PJRT_Client_BufferFromHostBuffer(args);
  return make_error(PJRT_Error_Code_RESOURCE_EXHAUSTED,
                    "Error allocating device buffer: Attempting to allocate %.2fM. "
                    "That was not possible. There are %.2fM free.; (0x0x0_HBM0)",
                    mebibytes, (double)(limit >> 20));
}

void limit_memory(PJRT_Api *api, const PJRT_Api *plugin) {
  limit = (int64_t)env_int("VIRTUAL_TPU_MEMORY_MIB", 0) << 20;
  if (!limit) return;
  cpu = plugin;
  at_start = heap_bytes();
  api->PJRT_Device_MemoryStats = memory_stats;
  api->PJRT_Client_BufferFromHostBuffer = copy_to_device;
}
