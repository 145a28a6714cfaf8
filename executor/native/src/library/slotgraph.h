/* slotgraph's scorer: raw rows to scores, with no Python.
 *
 * Any number of threads may call these functions on one model at once, except slotgraph_close. None of them throws or
 * aborts. Each returns a result, never null, which the caller checks and then passes to slotgraph_free. Text is UTF-8.
 * Nothing that a call is given is kept after it returns.
 */
#ifndef SLOTGRAPH_H
#define SLOTGRAPH_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

/* It rises only when a program that was built with an earlier header would no longer work. */
#define SLOTGRAPH_INTERFACE_VERSION 1

/* Returns the SLOTGRAPH_INTERFACE_VERSION that the library was built with. */
int32_t slotgraph_interface_version(void);

typedef struct slotgraph_model slotgraph_model;

typedef enum {
  SLOTGRAPH_OK = 0,
  SLOTGRAPH_BAD_ROWS = 1,  /* the message names the row, the column and the cause */
  SLOTGRAPH_BAD_MODEL = 2, /* it is missing, damaged, of a later version, or a delta for another base */
  SLOTGRAPH_TOO_LARGE = 3, /* the request is over a limit, or memory ran out */
  SLOTGRAPH_BAD_CALL = 4   /* an argument is null or unknown, or the model can't do this */
} slotgraph_status;

typedef struct {
  int32_t status;      /* a slotgraph_status */
  const char* text;    /* the error's message; otherwise what the function says, or "" */
  int64_t rows, width; /* a row's scores are its outputs side by side, as `slotgraph predict` prints them */
  const float* scores; /* rows * width of them, a row at a time */
} slotgraph_result;

void slotgraph_free(const slotgraph_result* result);

typedef enum { SLOTGRAPH_TEXT, SLOTGRAPH_INT64, SLOTGRAPH_UINT64, SLOTGRAPH_FLOAT, SLOTGRAPH_DOUBLE } slotgraph_type;

typedef struct {
  const char* name;
  int32_t type;           /* a slotgraph_type */
  const void* values;     /* for text, pointers to C strings, where null is missing. Null if all values are missing */
  const uint8_t* missing; /* null, or not 0 for each value that is missing. So is NaN */
  const int64_t* offsets; /* null, or for lists, where each row's values start, and where the last row's end */
} slotgraph_column;

struct ArrowSchema;
struct ArrowArray;

/* Raw rows in one of three forms. Leave the members of the other two zero. */
typedef struct {
  const char* json; /* an object, or a list of them. An object may leave out its missing values */
  size_t json_bytes;

  const slotgraph_column* columns;
  size_t column_count, row_count;

  const struct ArrowSchema* arrow_schema; /* a record batch, in Arrow's C data interface. The caller releases it */
  const struct ArrowArray* arrow_array;
} slotgraph_rows;

/* Maps the model's own file, and not a private copy in TMPDIR. Processes then share its pages, but nobody may write to
 * that file while it is open. */
#define SLOTGRAPH_IN_PLACE 1

/* Opens the folder that `slotgraph export --to native` wrote. `flags` is 0 or SLOTGRAPH_IN_PLACE. */
const slotgraph_result* slotgraph_open(const char* path, int32_t flags, slotgraph_model** model);

void slotgraph_close(slotgraph_model* model);

/* Gives JSON with the model's digest, its columns, its outputs and its watermark. */
const slotgraph_result* slotgraph_describe(slotgraph_model* model);

const slotgraph_result* slotgraph_score(slotgraph_model* model, const slotgraph_rows* rows);

/* Scores candidates, in their order. Each gets the values that it leaves out from the one row of the context, whose
 * share of the work is done once. */
const slotgraph_result* slotgraph_rank(slotgraph_model* model, const slotgraph_rows* context, const slotgraph_rows* candidates);

/* Moves to a delta (`--to native --base`) or to another whole model. Each call is answered wholly by the old version or
 * wholly by the new one, which starts from its own counters and histories. If this fails, the old version stays. */
const slotgraph_result* slotgraph_update(slotgraph_model* model, const char* path);

/* Adds events to the counters and histories: all of them, or none. Gives JSON that says how many were counted. */
const slotgraph_result* slotgraph_observe(slotgraph_model* model, const slotgraph_rows* events);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
