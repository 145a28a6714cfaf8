/* Scores each line of JSON on standard input. See ../README.md for how to build it. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>

#include "slotgraph.h"

static const slotgraph_result* checked(const slotgraph_result* result) {
  if (result->status == SLOTGRAPH_OK) return result;
  fprintf(stderr, "error: %s\n", result->text);
  exit(1);
}

int main(int count, char** arguments) {
  slotgraph_model* model;
  char* line = NULL;
  size_t room = 0;
  slotgraph_free(checked(slotgraph_open(count > 1 ? arguments[1] : ".", 0, &model)));
  for (ssize_t bytes; (bytes = getline(&line, &room, stdin)) > 0;) {
    const slotgraph_rows rows = {.json = line, .json_bytes = bytes};
    const slotgraph_result* result = checked(slotgraph_score(model, &rows));
    for (int64_t at = 0; at < result->rows * result->width; ++at) {
      printf("%.9g%c", result->scores[at], (at + 1) % result->width ? '\t' : '\n');
    }
    slotgraph_free(result);
  }
  free(line);
  slotgraph_close(model);
  return 0;
}
