/* The processes of a slice meet, as in libtpu's SliceBuilder: each connects to every address. */
#include "standin.h"

#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static int resolve(const char *address, struct sockaddr_in *found) {
  char *host = strdupa(address), *colon = strrchr(host, ':');
  struct addrinfo wanted = {.ai_family = AF_INET, .ai_socktype = SOCK_STREAM}, *match;
  if (!colon) return 0;
  *colon = 0;
  if (getaddrinfo(host, colon + 1, &wanted, &match)) return 0;
  memcpy(found, match->ai_addr, sizeof *found);
  freeaddrinfo(match);
  return 1;
}

static int connect_to(int task, const char *address) {
  struct sockaddr_in peer;
  int line = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  int answered = resolve(address, &peer) && !connect(line, (struct sockaddr *)&peer, sizeof peer);
  if (answered)
    keep_outgoing(task, line);
  else
    close(line);
  return answered;
}

PJRT_Error *meet_peers(int task) {
  int processes = slice.processes;
  char *addresses[256];
  int given = env_list("TPU_PROCESS_ADDRESSES", addresses, 256), on = 1;
  if (given != processes)
    return fail("Invalid --2a886c8_slice_builder_worker_addresses specified. "
                "Expected %d worker addresses, got %d.", processes, given);
  struct sockaddr_in own;
  if (task >= processes || !resolve(addresses[task], &own)) return fail("task %d has no address", task);
  int port = env_int("TPU_PROCESS_PORT", 8471);
  own.sin_port = htons(port);
  struct pollfd door = {socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), POLLIN};
  setsockopt(door.fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (bind(door.fd, (struct sockaddr *)&own, sizeof own) || listen(door.fd, 256))
    return fail("port %d is in use", port);
  time_t deadline = time(NULL) + env_int("VIRTUAL_TPU_MEET_SECONDS", 30);
  for (int i = 0; i < processes; i++)
    while (!connect_to(i, addresses[i])) {
      if (time(NULL) > deadline)
        return fail("Failed to establish SliceBuilder grpc channel to %s.", addresses[i]);
      usleep(5000);
    }
  for (int met = 0; met < processes;) {
    if (poll(&door, 1, 100) > 0) {
      keep_incoming(accept4(door.fd, NULL, NULL, SOCK_CLOEXEC));
      met++;
    } else if (time(NULL) > deadline) {
      return fail("a peer never reached port %d", port);
    }
  }
  return NULL;
}
