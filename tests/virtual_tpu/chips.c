/* Which chips a process gets: each has one owner, and a pair has one orientation. */
#include "standin.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>

static PJRT_Error *open_node(int number) {
  char node[64];
  snprintf(node, sizeof node, "%s%d", getenv("VIRTUAL_TPU_NODE"), number);
  int held = open(node, O_RDWR | O_CLOEXEC); /* Until the process exits. */
  if (held < 0) return fail("open(%s): No such file or directory", node);
  if (!flock(held, LOCK_EX | LOCK_NB)) return NULL;
  return strstr(node, "vfio")
             ? fail("open(%s): Device or resource busy: Device or resource busy; "
                    "Couldn't open iommu group %s", node, node)
             : fail("open(%s): Operation not permitted: Operation not permitted; "
                    "Couldn't open device: %s", node, node);
}

/* On 7x, TPU_VISIBLE_CHIPS counts chips of two nodes each (as Ray and vLLM set it), unless a
 * fourth process bound splits the chips into cores (as torch_xla and TorchTPU set it). */
static int nodes_per_entry(void) {
  char *bounds[4];
  if (env_list("TPU_PROCESS_BOUNDS", bounds, 4) == 4 && atoi(bounds[3]) > 1) return 1;
  return env_int("VIRTUAL_TPU_NODES_PER_CHIP", 1);
}

PJRT_Error *open_chips(int *devices) {
  char *visible[64];
  int present = env_int("VIRTUAL_TPU_CHIPS", 1), width = nodes_per_entry();
  if (!present) return fail("No ba16c7433 device found.");
  int listed = env_list("TPU_VISIBLE_CHIPS", visible, 64);
  int nodes = listed ? listed * width : present;
  for (int i = 0; i < nodes; i++) {
    PJRT_Error *error = open_node(listed ? atoi(visible[i / width]) * width + i % width : i);
    if (error) return error;
  }
  *devices = nodes * env_int("VIRTUAL_TPU_CORES_PER_CHIP", 1);
  return NULL;
}

PJRT_Error *check_mesh(void) {
  const char *wired = getenv("VIRTUAL_TPU_PAIR_BOUNDS");
  int is_pair = slice.processes * slice.devices_per_process == 2;
  const char *asked = getenv(slice.processes == 2 ? "TPU_PROCESS_BOUNDS" : "TPU_CHIPS_PER_PROCESS_BOUNDS");
  if (is_pair && wired && asked && strcmp(wired, asked))
    return fail("Mesh build failed, duplicate coordinate assignment");
  return NULL;
}
