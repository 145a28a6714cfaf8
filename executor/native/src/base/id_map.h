// A hash map that gives each distinct uint64 key the next row number. Reference: executor/data/id_map.py.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "base/mix.h"
#include "base/prefetch.h"

namespace slotgraph {

// Keys are stored once, in row order, and an open-addressed index holds only row numbers. No key is
// reserved as a marker, and a key costs 8 bytes plus 8 to 16 of index.
class IdMap {
 public:
  const std::vector<uint64_t>& keys() const { return keys_; }

  // Writes each key's row, or -1 if the key is absent.
  void Find(const uint64_t* keys, size_t count, int64_t* rows) const {
    if (keys_.empty()) return void(std::fill_n(rows, count, -1));
    // It works in short passes, so that many cache misses overlap, and only a collision branches.
    for (size_t first = 0; first < count; first += kPassKeys) {
      const size_t last = std::min(first + kPassKeys, count);
      for (size_t i = first; i < last; ++i) PrefetchLine(&index_[rows[i] = Home(keys[i])]);
      for (size_t i = first; i < last; ++i) PrefetchLine(&keys_[std::max<int64_t>(rows[i] = int64_t{index_[rows[i]]} - 1, 0)]);
      uint32_t collided[kPassKeys], collisions = 0;
      for (size_t i = first; i < last; ++i) {
        collided[collisions] = i - first;
        collisions += (rows[i] >= 0) & (keys_[std::max<int64_t>(rows[i], 0)] != keys[i]);
      }
      for (uint32_t at = 0; at < collisions; ++at) {
        const size_t i = first + collided[at];
        rows[i] = int64_t{index_[Probe(keys[i])]} - 1;
      }
    }
  }

  // Start to fetch the two places that a lookup reads, in this order. Many maps' cache misses can then overlap.
  void PrefetchEntry(uint64_t key) const { PrefetchLine(&index_[Home(key)]); }
  void PrefetchKey(uint64_t key) const {
    if (const uint32_t entry = index_[Home(key)]) PrefetchLine(&keys_[entry - 1]);
  }

  int64_t Find(uint64_t key) const { return int64_t{index_[Probe(key)]} - 1; }

  void Insert(const uint64_t* keys, size_t count, int64_t* rows) {
    for (size_t i = 0; i < count; ++i) {
      Prefetch(keys, i, count);
      uint32_t& entry = index_[Probe(keys[i])];
      if (entry == 0) {
        if (keys_.size() == UINT32_MAX) throw std::length_error("an id map holds at most 2**32 - 1 keys");
        keys_.push_back(keys[i]);
        entry = static_cast<uint32_t>(keys_.size());
      }
      rows[i] = int64_t{entry} - 1;
      if (2 * keys_.size() > index_.size()) Grow();
    }
  }

 private:
  static constexpr size_t kAhead = 8, kPassKeys = 128;

  size_t Home(uint64_t key) const { return Mix(key) & (index_.size() - 1); }

  // Returns the index entry that holds the key's row, or the empty one where it belongs.
  size_t Probe(uint64_t key) const {
    size_t at = Home(key);
    while (index_[at] != 0 && keys_[index_[at] - 1] != key) at = (at + 1) & (index_.size() - 1);
    return at;
  }

  // A lookup has two dependent cache misses, so the index entry is prefetched first, and its key later.
  void Prefetch(const uint64_t* keys, size_t i, size_t count) const {
    if (i + 2 * kAhead >= count) return;
    PrefetchEntry(keys[i + 2 * kAhead]), PrefetchKey(keys[i + kAhead]);
  }

  void Grow() {
    index_ = std::vector<uint32_t>(2 * index_.size());
    for (size_t row = 0; row < keys_.size(); ++row) {
      if (row + kAhead < keys_.size()) PrefetchLine(&index_[Home(keys_[row + kAhead])]);
      size_t at = Home(keys_[row]);
      while (index_[at] != 0) at = (at + 1) & (index_.size() - 1);
      index_[at] = static_cast<uint32_t>(row + 1);
    }
  }

  std::vector<uint64_t> keys_;
  std::vector<uint32_t> index_ = std::vector<uint32_t>(16);  // row + 1, or 0 where empty
};

}  // namespace slotgraph
