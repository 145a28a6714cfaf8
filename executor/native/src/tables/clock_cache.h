// A CLOCK cache that gives a host tier's rows slots on the device. Reference: executor/tables/storage.py.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/prefetch.h"

namespace slotgraph {

struct ClockCache {
  static constexpr uint8_t kReused = 1, kPinned = 2;
  static constexpr int64_t kAhead = 48;

  int32_t* slot_of;  // each row's slot plus one, or 0 if it isn't cached
  int32_t* row_of;   // each slot's row, or -1
  uint8_t* marks;
  int64_t size, hand;

  // Writes each row's slot; and for each miss, its place among the rows and the row that it displaces.
  // Returns the number of misses. The distinct rows must fit.
  int64_t Assign(const int32_t* rows, int64_t count, int32_t* slots, int32_t* missed, int32_t* displaced) {
    int64_t absent = 0, misses = 0;
    for (int64_t at = 0; at < count; ++at) {
      PrefetchLine(slot_of + rows[std::min(at + kAhead, count - 1)]);
      slots[at] = rows[at] < 0 ? -1 : slot_of[rows[at]] - 1;
      missed[absent] = at;
      absent += (slots[at] < 0) & (rows[at] >= 0);
    }
    for (int64_t at = 0; at < count; ++at) {
      if (slots[at] >= 0) marks[slots[at]] = kPinned | kReused;
    }
    for (int64_t next = 0; next < absent; ++next) {
      PrefetchLine(slot_of + rows[missed[std::min(next + kAhead, absent - 1)]]);
      const int32_t at = missed[next];
      int32_t& slot = slot_of[rows[at]];
      if (slot) {
        marks[slot - 1] |= kReused;
      } else {
        slot = Victim() + 1;
        missed[misses] = at, displaced[misses++] = row_of[slot - 1];
        row_of[slot - 1] = rows[at], marks[slot - 1] = kPinned;
      }
      slots[at] = slot - 1;
    }
    for (int64_t at = 0; at < misses; ++at) {
      PrefetchLine(slot_of + displaced[std::min(at + kAhead, misses - 1)]);
      if (displaced[at] >= 0) slot_of[displaced[at]] = 0;
    }
    for (int64_t at = 0; at < count; ++at) {
      if (slots[at] >= 0) marks[slots[at]] &= kReused;
    }
    return misses;
  }

  // Returns the slot to evict. A row that was used again since the hand last passed is spared once.
  int32_t Victim() {
    for (; marks[hand]; hand = hand + 1 == size ? 0 : hand + 1) {
      if (marks[hand] == kReused) marks[hand] = 0;
    }
    return hand;
  }
};

}  // namespace slotgraph
