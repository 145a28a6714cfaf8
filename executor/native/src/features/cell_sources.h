// Reads cells from a block of delimited text, or from an Arrow batch. A function returns false to leave the input to
// its reference: executor/data/formats/delimited.py or executor/data/features/plan/cells.py.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "features/cells.h"

// The structures of Arrow's C data interface, which every Arrow library shares.
struct ArrowSchema {
  const char *format, *name, *metadata;
  int64_t flags, n_children;
  ArrowSchema **children, *dictionary;
  void (*release)(ArrowSchema*);
  void* private_data;
};

struct ArrowArray {
  int64_t length, null_count, offset, n_buffers, n_children;
  const void** buffers;
  ArrowArray **children, *dictionary;
  void (*release)(ArrowArray*);
  void* private_data;
};

namespace slotgraph {

size_t CountLines(std::string_view text);

// Splits lines into `columns`. Each line must have one cell for each, and no quotes. A null column is skipped.
bool SplitDelimited(std::string_view text, char delimiter, const std::vector<Cells*>& columns, size_t* rows);

// Reads `count` rows of an array, from its row `first` on.
bool ReadArrow(const ArrowSchema& schema, const ArrowArray& array, int64_t first, int64_t count, Cells* column);

}  // namespace slotgraph
