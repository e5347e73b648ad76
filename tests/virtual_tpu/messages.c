/* Messages between devices, over the connections that the processes made when they met.
 *
 * Those on one route arrive in order. As on hardware, waiting for a process that is gone hangs.
 */
#include "standin.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct header {
  struct route route;
  uint64_t size;
};

static struct message {
  struct message *next;
  struct header header;
  char data[];
} *inbox;
static int outgoing[256];
static pthread_mutex_t sending = PTHREAD_MUTEX_INITIALIZER, sorting = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t arrived = PTHREAD_COND_INITIALIZER;

static int read_all(int line, void *data, size_t size) {
  for (ssize_t got; size; data = (char *)data + got, size -= got)
    if ((got = recv(line, data, size, MSG_WAITALL)) <= 0) return 0;
  return 1;
}

static void write_all(int line, const void *data, size_t size) {
  for (ssize_t sent; size; data = (const char *)data + sent, size -= sent)
    if ((sent = TEMP_FAILURE_RETRY(send(line, data, size, MSG_NOSIGNAL))) < 0) return;
}

/* Reads whatever comes, so that two devices that send to each other cannot block. */
static void *fill_inbox(void *line) {
  struct header header;
  while (read_all((intptr_t)line, &header, sizeof header)) {
    struct message *message = malloc(sizeof *message + header.size), **end = &inbox;
    *message = (struct message){.header = header};
    if (!read_all((intptr_t)line, message->data, header.size)) break;
    pthread_mutex_lock(&sorting);
    while (*end) end = &(*end)->next;
    *end = message;
    pthread_cond_broadcast(&arrived);
    pthread_mutex_unlock(&sorting);
  }
  return NULL;
}

void keep_incoming(int line) {
  pthread_t reader;
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before); /* Signals are for the program's own threads. */
  pthread_create(&reader, NULL, fill_inbox, (void *)(intptr_t)line);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_detach(reader);
}

void keep_outgoing(int task, int line) {
  setsockopt(line, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
  outgoing[task] = line;
}

void send_message(struct route route, const void *data, size_t size) {
  int line = outgoing[task_of_device(route.to)];
  pthread_mutex_lock(&sending);
  write_all(line, &(struct header){route, size}, sizeof(struct header));
  write_all(line, data, size);
  pthread_mutex_unlock(&sending);
}

static struct message *take_from_inbox(struct route route) {
  for (struct message **link = &inbox, *message; (message = *link); link = &message->next)
    if (!memcmp(&message->header.route, &route, sizeof route)) {
      *link = message->next;
      return message;
    }
  return NULL;
}

void receive_message(struct route route, void *data, size_t size) {
  struct message *message;
  pthread_mutex_lock(&sorting);
  while (!(message = take_from_inbox(route))) pthread_cond_wait(&arrived, &sorting);
  pthread_mutex_unlock(&sorting);
  if (message->header.size != size) {
    fprintf(stderr,
            "virtual TPU: devices %d and %d are in different collectives, of %zu and %zu bytes\n",
            route.from, route.to, (size_t)message->header.size, size);
    abort();
  }
  memcpy(data, message->data, size);
  free(message);
}
