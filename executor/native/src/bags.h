// From a batch's ids to table rows. executor/tables/bags.py holds the reference.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

namespace slotgraph {

enum class Pooling { kNone, kSum, kMean, kSqrt };

// One slot of a block of examples.
struct SlotIds {
  const uint64_t* ids;
  const int64_t* offsets;  // null if every row has `per_row` ids
  const float* weights;    // may be null
  int64_t per_row;
  Pooling pooling;
  uint64_t table_rows;
  int32_t first_row;
  std::optional<uint64_t> padding;

  int64_t Start(int64_t row) const { return offsets ? offsets[row] : row * per_row; }
};

struct BadId {
  size_t slot;
  int64_t position;
};

// Writes the bags of rows [start, stop), row by row. `weights` may be null.
inline std::optional<BadId> FillBags(const std::vector<SlotIds>& slots, int64_t start, int64_t stop, int32_t* rows,
                                     int32_t* offsets, float* weights) {
  int32_t count = 0;
  *offsets++ = 0;
  for (int64_t row = start; row < stop; ++row) {
    for (const SlotIds& slot : slots) {
      const int64_t begin = slot.Start(row), end = slot.Start(row + 1);
      float scale = 1;
      if (slot.pooling == Pooling::kMean) scale /= static_cast<float>(end - begin);
      if (slot.pooling == Pooling::kSqrt) scale /= std::sqrt(static_cast<float>(end - begin));
      for (int64_t at = begin; at < end; ++at) {
        const uint64_t id = slot.ids[at];
        if (id >= slot.table_rows) return BadId{static_cast<size_t>(&slot - slots.data()), at};
        rows[count] = slot.first_row + static_cast<int32_t>(id);
        if (weights) weights[count] = slot.weights ? scale * slot.weights[at] : scale;
        count += id != slot.padding;
        if (slot.pooling == Pooling::kNone) *offsets++ = count;
      }
      if (slot.pooling != Pooling::kNone) *offsets++ = count;
    }
  }
  return std::nullopt;
}

// Numbers rows in the order of their first appearance.
class Deduplicator {
 public:
  Deduplicator(int64_t most_rows, int32_t* distinct) : distinct_(distinct) {
    int bits = 4;
    while ((int64_t{1} << bits) < 2 * most_rows) ++bits;
    shift_ = 64 - bits;
    static thread_local std::vector<Cell> storage;
    storage.assign(size_t{1} << bits, Cell{});
    cells_ = storage.data();
    mask_ = storage.size() - 1;
  }

  void Add(const int32_t* rows, int64_t count, int32_t* positions) {
    int32_t size = size_;
    for (int64_t at = 0; at < count; ++at) {
      const uint32_t key = static_cast<uint32_t>(rows[at]) + 1;
      size_t index = (key * uint64_t{0x9E3779B97F4A7C15}) >> shift_;
      // Whether a row is new can't be predicted, so only a collision may branch.
      while (std::min(cells_[index].key, cells_[index].key ^ key) != 0) index = (index + 1) & mask_;
      Cell& cell = cells_[index];
      const int32_t is_new = cell.key == 0;
      cell = {key, cell.position | (size & -is_new)};
      positions[at] = cell.position;
      distinct_[size] = rows[at];
      size += is_new;
    }
    size_ = size;
  }

  int32_t size() const { return size_; }

 private:
  struct Cell {
    uint32_t key = 0;  // the row plus one, or 0 if the cell is free
    int32_t position = 0;
  };

  int32_t* distinct_;
  Cell* cells_;
  size_t mask_;
  int shift_;
  int32_t size_ = 0;
};

}  // namespace slotgraph
