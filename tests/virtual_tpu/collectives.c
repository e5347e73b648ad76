/* Collectives between processes.
 *
 * The CPU plugin has only xla::cpu::InProcessCommunicator, which waits for threads of its own
 * process. We replace that class's virtual methods with ones that exchange messages. The structs
 * here mirror its C++ types in xla-cpu-pjrt 0.0.1 on x86-64, and build_standin.py finds the
 * addresses.
 */
#include "standin.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct { char *data; uint64_t size, payload; } Buffer;
typedef struct { void *vtable; size_t rank, ranks; } Communicator;
typedef struct { int64_t rank; bool is_set; } OptionalRank;
typedef struct { const int64_t *ranks; size_t count; } Ranks;
typedef struct { _Alignas(16) char room[256]; } Future; /* Returned through the first argument. */
typedef struct { /* absl::InlinedVector */
  size_t is_on_heap : 1, count : 63;
  union { Buffer *heap, inlined[4]; };
} Buffers;
typedef struct { /* CpuCollectives::Executor */
  void *vtable;
  int64_t run_id, *devices, *devices_end, *devices_capacity;
  int32_t participants, kind;
  int64_t operation_id, timeout[2];
} Executor;

enum { FLOAT32 = 11, SUM = 0 };

static Future *(*all_reduce_in_process)(Future *, Communicator *, Buffer, Buffer, int type,
                                        size_t count, int reduction, const Executor *);

static struct route route(const Executor *executor, size_t from, size_t to) {
  uint64_t group = 0;
  for (int64_t *device = executor->devices; device < executor->devices_end; device++)
    group = group * 1000003 + *device + 1;
  return (struct route){executor->devices[from], executor->devices[to], group};
}

/* Sends rank i the piece at i * stride of `from`, and puts the piece from rank i at i * size. */
static void exchange(const Communicator *self, const Executor *executor, const char *from,
                     size_t stride, char *to, size_t size) {
  for (size_t i = 0; i < self->ranks; i++)
    send_message(route(executor, self->rank, i), from + i * stride, size);
  for (size_t i = 0; i < self->ranks; i++)
    receive_message(route(executor, i, self->rank), to + i * size, size);
}

/* A copy under which `participants` threads meet, apart from any other collective. */
static Executor private_meeting(const Executor *executor, int participants) {
  static _Atomic int64_t meetings;
  Executor copy = *executor;
  copy.run_id = --meetings;
  copy.participants = participants;
  return copy;
}

/* C cannot make a ready future, so this takes that of an all-reduce with one participant. */
static Future *finished(Future *future, const Communicator *self, const Executor *executor) {
  float in = 0, out;
  Executor alone = private_meeting(executor, 1);
  return all_reduce_in_process(future, &(Communicator){self->vtable, 0, 1},
                               (Buffer){(char *)&in, sizeof in}, (Buffer){(char *)&out, sizeof out},
                               FLOAT32, 1, SUM, &alone);
}

struct participant {
  pthread_t thread;
  Communicator communicator;
  Buffer in, out;
  int type, reduction;
  size_t count;
  const Executor *executor;
  Future *future;
};

static void *take_part(void *argument) {
  struct participant *it = argument;
  return all_reduce_in_process(it->future, &it->communicator, it->in, it->out, it->type, it->count,
                               it->reduction, it->executor);
}

/* Fetches each rank's piece, and has a thread act as that rank, so the plugin does the arithmetic. */
static Future *reduce(Future *future, Communicator *self, Buffer in, size_t stride, Buffer out,
                      int type, size_t count, int reduction, const Executor *executor) {
  size_t ranks = self->ranks, size = out.size;
  char *pieces = malloc(ranks * size), *results = malloc(ranks * size);
  exchange(self, executor, in.data, stride, pieces, size);
  Executor meeting = private_meeting(executor, ranks);
  struct participant all[ranks];
  Future unused[ranks];
  for (size_t i = 0; i < ranks; i++) {
    all[i] = (struct participant){
        .communicator = {self->vtable, i, ranks}, .in = {pieces + i * size, size},
        .out = {results + i * size, size}, .type = type, .reduction = reduction, .count = count,
        .executor = &meeting, .future = i ? &unused[i] : future};
    pthread_create(&all[i].thread, NULL, take_part, &all[i]);
  }
  for (size_t i = 0; i < ranks; i++) pthread_join(all[i].thread, NULL);
  memcpy(out.data, results, size);
  free(pieces);
  free(results);
  return future;
}

static Future *all_reduce(Future *future, Communicator *self, Buffer in, Buffer out, int type,
                          size_t count, int reduction, const Executor *executor) {
  return reduce(future, self, in, 0, out, type, count, reduction, executor);
}

static Future *reduce_scatter(Future *future, Communicator *self, Buffer in, Buffer out, int type,
                              size_t count, int reduction, const Executor *executor) {
  return reduce(future, self, in, out.size, out, type, count, reduction, executor);
}

static Future *all_gather(Future *future, Communicator *self, Buffer in, Buffer out, int type,
                          size_t count, const Executor *executor) {
  exchange(self, executor, in.data, 0, out.data, in.size);
  return finished(future, self, executor);
}

static Future *all_to_all(Future *future, Communicator *self, Buffers *ins, Buffers *outs, int type,
                          size_t count, const Executor *executor) {
  Buffer *in = ins->is_on_heap ? ins->heap : ins->inlined;
  Buffer *out = outs->is_on_heap ? outs->heap : outs->inlined;
  for (size_t i = 0; i < self->ranks; i++)
    send_message(route(executor, self->rank, i), in[i].data, in[i].size);
  for (size_t i = 0; i < self->ranks; i++)
    receive_message(route(executor, i, self->rank), out[i].data, out[i].size);
  return finished(future, self, executor);
}

static Future *permute(Future *future, Communicator *self, Buffer in, Buffer out, int type,
                       size_t count, OptionalRank source, Ranks targets, const Executor *executor) {
  for (size_t i = 0; i < targets.count; i++)
    send_message(route(executor, self->rank, targets.ranks[i]), in.data, in.size);
  if (source.is_set)
    receive_message(route(executor, source.rank, self->rank), out.data, out.size);
  else
    memset(out.data, 0, out.size);
  return finished(future, self, executor);
}

static void replace_method(char *base, size_t method, void *replacement) {
  void **slot = (void **)(base + PLUGIN_VTABLE);
  while (*slot != base + method) slot++;
  mprotect((void *)((uintptr_t)slot & -(uintptr_t)getpagesize()), 1, PROT_READ | PROT_WRITE);
  *slot = replacement;
}

void connect_collectives(void *plugin) {
  if (all_reduce_in_process) return;
  struct link_map *loaded;
  dlinfo(plugin, RTLD_DI_LINKMAP, &loaded);
  char *base = (char *)loaded->l_addr;
  all_reduce_in_process = (void *)(base + PLUGIN_ALL_REDUCE);
  replace_method(base, PLUGIN_ALL_REDUCE, all_reduce);
  replace_method(base, PLUGIN_REDUCE_SCATTER, reduce_scatter);
  replace_method(base, PLUGIN_ALL_GATHER, all_gather);
  replace_method(base, PLUGIN_ALL_TO_ALL, all_to_all);
  replace_method(base, PLUGIN_PERMUTE, permute);
}
