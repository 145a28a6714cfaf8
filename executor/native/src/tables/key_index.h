// A hash index of a growing table's rows. executor/tables/id_rows.py holds the reference, and owns the memory.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/prefetch.h"
#include "tables/bags.h"

namespace slotgraph {

// A row's key and counts. They lie together, so that counting an id touches no other cache line.
struct Record {
  uint64_t id;
  float shows, clicks;
  uint32_t last_step;
  uint16_t slice, unseen_days;
};

// Open addressing over 4-byte cells. A cell is 0, or the row plus one with some bits of the key's hash above
// it, which spare most probes a visit to the record.
class KeyIndex {
 public:
  KeyIndex(Record* records, size_t capacity, uint32_t* cells, size_t size)
      : records_(records), cells_(cells), capacity_(capacity), size_(size) {
    while (row_mask_ < capacity) row_mask_ = 2 * row_mask_ + 1;
  }

  Record* records() const { return records_; }
  int64_t capacity() const { return capacity_; }

  // Looks up the slice and id that each key(at) gives, and calls visit(at, row). An absent key has the row -1.
  template <typename Key, typename Visit>
  void Find(int64_t count, const Key& key, const Visit& visit) const {
    // A lookup is two dependent cache misses, so each is prefetched while earlier keys are being visited.
    uint64_t hashes[4 * kAhead];
    size_t places[4 * kAhead];
    for (int64_t at = -2 * kAhead; at < count; ++at) {
      if (const size_t next = at + 2 * kAhead; next < static_cast<size_t>(count)) {
        const auto [slice, id] = key(next);
        PrefetchLine(cells_ + Home(hashes[next % (4 * kAhead)] = KeyHash(slice, id)));
      }
      if (const size_t next = at + kAhead; next < static_cast<size_t>(count)) {
        const uint64_t hash = hashes[next % (4 * kAhead)];
        const Record* record = records_ + Row(cells_[places[next % (4 * kAhead)] = Candidate(Home(hash), hash)]);
        PrefetchLine(record), PrefetchLine(&record->unseen_days);
      }
      if (at < 0) continue;
      const auto [slice, id] = key(at);
      size_t place = places[at % (4 * kAhead)];
      while (cells_[place] != 0 && !Holds(cells_[place], slice, id)) place = Candidate(Next(place), hashes[at % (4 * kAhead)]);
      visit(at, Row(cells_[place]));
    }
  }

  // Adds these rows. Their records must hold keys that are not in the index yet.
  void Add(const int32_t* rows, int64_t count) {
    for (int64_t at = 0; at < count; ++at) {
      if (at + kAhead < count) PrefetchLine(cells_ + Home(HashOf(rows[at + kAhead])));
      const uint64_t hash = HashOf(rows[at]);
      size_t place = Home(hash);
      while (cells_[place] != 0) place = Next(place);
      cells_[place] = Tag(hash) | (rows[at] + 1);
    }
  }

  // Removes these rows. Later cells move back into the gap, so no tombstone is left to slow lookups down.
  void Remove(const int32_t* rows, int64_t count) {
    for (int64_t at = 0; at < count; ++at) {
      if (at + kAhead < count) PrefetchLine(cells_ + Home(HashOf(rows[at + kAhead])));
      size_t gap = Home(HashOf(rows[at]));
      while (Row(cells_[gap]) != rows[at]) gap = Next(gap);
      for (size_t place = Next(gap); cells_[place] != 0; place = Next(place)) {
        if (Distance(Home(HashOf(Row(cells_[place]))), place) >= Distance(gap, place)) {
          cells_[gap] = cells_[place];
          gap = place;
        }
      }
      cells_[gap] = 0;
    }
  }

 private:
  static constexpr int64_t kAhead = 32;

  size_t Home(uint64_t hash) const { return (hash >> 32) * size_ >> 32; }
  size_t Next(size_t place) const { return place + 1 == size_ ? 0 : place + 1; }
  size_t Distance(size_t from, size_t to) const { return to >= from ? to - from : to + size_ - from; }
  uint32_t Tag(uint64_t hash) const { return static_cast<uint32_t>(hash) & ~row_mask_; }
  int32_t Row(uint32_t cell) const { return static_cast<int32_t>((cell & row_mask_) - 1); }
  uint64_t HashOf(int32_t row) const { return KeyHash(records_[row].slice, records_[row].id); }

  bool Holds(uint32_t cell, int32_t slice, uint64_t id) const {
    return records_[Row(cell)].id == id && records_[Row(cell)].slice == slice;
  }

  // Returns the first cell from `place` on that is empty, or has this hash's tag.
  size_t Candidate(size_t place, uint64_t hash) const {
    while (cells_[place] != 0 && (cells_[place] & ~row_mask_) != Tag(hash)) place = Next(place);
    return place;
  }

  Record* records_;
  uint32_t* cells_;
  size_t capacity_, size_;
  uint32_t row_mask_ = 1;
};

}  // namespace slotgraph
