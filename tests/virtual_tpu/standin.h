/* What the parts of the stand-in for libtpu share. */
#pragma once
#define _GNU_SOURCE
#include <stddef.h>
#include <stdint.h>

#include "pjrt_c_api.h"

#pragma GCC visibility push(hidden)

/* Every process has the CPU plugin's copy of all the slice's devices, and uses only its own. */
extern struct slice {
  int processes, devices_per_process, first_device;
} slice;

/* libtpu_standin.c */
PJRT_Error *make_error(PJRT_Error_Code code, const char *format, ...);
#define fail(...) make_error(PJRT_Error_Code_UNKNOWN, "TPU initialization failed: " __VA_ARGS__)
int task_of_device(int device);

/* environment.c */
int env_int(const char *name, int fallback);
int env_list(const char *name, char *items[], int room);

/* chips.c */
PJRT_Error *open_chips(int *devices);
PJRT_Error *check_mesh(void);

/* peers.c */
PJRT_Error *meet_peers(int task);

/* messages.c */
struct route {
  int32_t from, to; /* Devices. */
  uint64_t group;
};
void keep_outgoing(int task, int line);
void keep_incoming(int line);
void send_message(struct route route, const void *data, size_t size);
void receive_message(struct route route, void *data, size_t size);

/* device_memory.c */
void limit_memory(PJRT_Api *api, const PJRT_Api *plugin);

/* pinned_memory.c */
void offer_pinned_memory(PJRT_Api *api);

/* saved_programs.c */
void keep_loaded_programs(PJRT_Api *api, const PJRT_Api *plugin);

/* collectives.c */
void connect_collectives(void *plugin);

#pragma GCC visibility pop
