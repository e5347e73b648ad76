/* Lets a program that was loaded from a cache be saved again, as TorchTPU's caches do.
 *
 * The CPU plugin would leave out its machine code, so the bytes that it was loaded from are kept.
 */
#include "standin.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct program {
  struct program *next;
  const void *handle;
  char *bytes; /* NULL for a program that was compiled here. */
  size_t size;
};

static const PJRT_Api *cpu;
static struct program *programs; /* Newest first, since handles are reused. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void remember(struct program entry) {
  struct program *copy = malloc(sizeof *copy);
  pthread_mutex_lock(&lock);
  *copy = entry;
  copy->next = programs;
  programs = copy;
  pthread_mutex_unlock(&lock);
}

static struct program find(const void *handle) {
  pthread_mutex_lock(&lock);
  struct program *found = programs;
  while (found && found->handle != handle) found = found->next;
  pthread_mutex_unlock(&lock);
  return found ? *found : (struct program){0};
}

static PJRT_Error *compile(PJRT_Client_Compile_Args *args) {
  PJRT_Error *error = cpu->PJRT_Client_Compile(args);
  if (!error) remember((struct program){.handle = args->executable});
  return error;
}

static PJRT_Error *load(PJRT_Executable_DeserializeAndLoad_Args *args) {
  PJRT_Error *error = cpu->PJRT_Executable_DeserializeAndLoad(args);
  if (error) return error;
  size_t size = args->serialized_executable_size;
  char *bytes = memcpy(malloc(size), args->serialized_executable, size);
  remember((struct program){.handle = args->loaded_executable, .bytes = bytes, .size = size});
  return NULL;
}

static PJRT_Error *get_executable(PJRT_LoadedExecutable_GetExecutable_Args *args) {
  PJRT_Error *error = cpu->PJRT_LoadedExecutable_GetExecutable(args);
  struct program same = find(args->loaded_executable);
  same.handle = args->executable;
  if (!error) remember(same);
  return error;
}

static void keep_bytes(PJRT_SerializedExecutable *unused) {}

static PJRT_Error *save(PJRT_Executable_Serialize_Args *args) {
  struct program known = find(args->executable);
  if (!known.bytes) return cpu->PJRT_Executable_Serialize(args);
  args->serialized_bytes = known.bytes;
  args->serialized_bytes_size = known.size;
  args->serialized_executable = (PJRT_SerializedExecutable *)known.bytes;
  args->serialized_executable_deleter = keep_bytes;
  return NULL;
}

void keep_loaded_programs(PJRT_Api *api, const PJRT_Api *plugin) {
  cpu = plugin;
  api->PJRT_Client_Compile = compile;
  api->PJRT_Executable_DeserializeAndLoad = load;
  api->PJRT_LoadedExecutable_GetExecutable = get_executable;
  api->PJRT_Executable_Serialize = save;
}
