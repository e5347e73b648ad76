/* Reads environment variables. */
#include "standin.h"

#include <stdlib.h>
#include <string.h>

int env_int(const char *name, int fallback) {
  return getenv(name) ? atoi(getenv(name)) : fallback;
}

/* Splits a comma-separated variable; an unset one has no items. */
int env_list(const char *name, char *items[], int room) {
  int count = 0;
  char *rest = strdup(getenv(name) ? getenv(name) : ""), *item;
  while (count < room && (item = strsep(&rest, ",")) && *item) items[count++] = item;
  return count;
}
