/* Times the C library for native.py: EXPORT ROWS.jsonl. It prints the clock at its first score, and then the median
 * seconds for one row. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "slotgraph.h"

enum { kMostRows = 100000 };

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static int by_size(const void* a, const void* b) { return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b); }

static void check(const slotgraph_result* result) {
  if (result->status) fprintf(stderr, "%s\n", result->text), exit(1);
  slotgraph_free(result);
}

int main(int count, char** arguments) {
  static double seconds[kMostRows];
  slotgraph_model* model;
  FILE* file = fopen(arguments[count - 1], "r");
  char* line = NULL;
  size_t room = 0, rows = 0;
  check(slotgraph_open(arguments[1], 0, &model));
  for (ssize_t bytes; rows < kMostRows && (bytes = getline(&line, &room, file)) > 0; ++rows) {
    struct timespec start, stop;
    clock_gettime(CLOCK_MONOTONIC, &start);
    check(slotgraph_score(model, &(slotgraph_rows){.json = line, .json_bytes = bytes}));
    clock_gettime(CLOCK_MONOTONIC, &stop);
    seconds[rows] = stop.tv_sec - start.tv_sec + (stop.tv_nsec - start.tv_nsec) / 1e9;
    if (!rows) printf("%.6f\n", now());
  }
  qsort(seconds, rows, sizeof *seconds, by_size);
  printf("%.9f\n", seconds[rows / 2]);
}
