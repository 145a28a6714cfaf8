// Cells from a block of delimited text, or from an Arrow batch. Each function returns false for what it
// leaves to its reference: data/formats/delimited.py and data/features/plan/cells.py.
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

// Lines that each have one cell for each of `columns`, and no quotes. A null column isn't wanted.
bool SplitDelimited(std::string_view text, char delimiter, const std::vector<Cells*>& columns, size_t* rows);

bool ReadArrow(const ArrowSchema& schema, const ArrowArray& array, Cells* column);

}  // namespace slotgraph
