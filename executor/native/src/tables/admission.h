// Counts a step's keys in a growing table, and admits new ones. Reference: executor/tables/admission.py.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "base/draws.h"
#include "tables/key_index.h"

namespace slotgraph {

constexpr uint16_t kFreeSlice = 0xFFFF;

// The arrays of an IdRows, with a journal: for each key, its row here or -1, and that row's earlier record.
struct IdRows {
  KeyIndex* index;
  int32_t* free_rows;  // a stack
  int64_t* extent;     // how many rows have ever been given out, and how many of those are free
  int64_t* sizes;      // of each slice
  int32_t* rows;
  Record* before;

  Record& operator[](int32_t row) const { return index->records()[row]; }

  int64_t Room() const { return index->capacity() - extent[0] + extent[1]; }

  // Assigns a row to a key. The row is added to the index later, along with the step's other new rows.
  int32_t Add(int64_t key, const Record& record) {
    rows[key] = extent[1] ? free_rows[--extent[1]] : static_cast<int32_t>(extent[0]++);
    before[key].slice = kFreeSlice;
    (*this)[rows[key]] = record;
    ++sizes[record.slice];
    return rows[key];
  }

  void Count(Keys keys, int64_t key, int32_t row, const uint32_t* steps) {
    rows[key] = row;
    Record& record = (*this)[row];
    before[key] = record;
    if (!(keys.shows[key] > 0)) return;
    record.shows += keys.shows[key];
    record.clicks += keys.clicks[key];
    record.last_step = steps[record.slice];
    record.unseen_days = 0;
  }

  void Remove(const std::vector<int32_t>& leaving) {
    index->Remove(leaving.data(), leaving.size());
    for (const int32_t row : leaving) {
      --sizes[(*this)[row].slice];
      (*this)[row].slice = kFreeSlice;
      free_rows[extent[1]++] = row;
    }
  }
};

struct Entry {
  float least_shows;   // 0 without a count filter
  double probability;  // 1 if chance plays no part
  const uint32_t* stream_key;
};

class Admitter {
 public:
  Admitter(IdRows kept, IdRows waiting, Entry entry, Keys keys, bool* admitted)
      : kept_(kept), waiting_(waiting), entry_(entry), keys_(keys), admitted_(admitted) {}

  bool HasRoom(int64_t keys) const { return kept_.Room() >= keys && (!entry_.least_shows || waiting_.Room() >= keys); }

  // Counts and admits one step's keys, which are distinct. `steps` has the step's number for each slice.
  void Step(int64_t begin, int64_t end, const uint32_t* steps) {
    newcomers_.clear();
    kept_.index->Find(end - begin, [&](int64_t at) { return keys_.At(begin + at); }, [&](int64_t at, int32_t row) {
      if (row >= 0) return kept_.Count(keys_, begin + at, row, steps);
      kept_.rows[begin + at] = -1;
      if (keys_.shows[begin + at] > 0) newcomers_.push_back(begin + at);
    });
    if (entry_.least_shows) CountWaiting(steps);
    added_.clear(), passed_.clear();
    for (const int64_t key : newcomers_) {
      const Record record = entry_.least_shows ? waiting_[waiting_.rows[key]] : FirstRecord(key, steps);
      if (record.shows < entry_.least_shows || !Lucky(record)) continue;
      if (entry_.least_shows) passed_.push_back(waiting_.rows[key]);
      added_.push_back(kept_.Add(key, record));
      admitted_[key] = true;
    }
    kept_.index->Add(added_.data(), added_.size());
    waiting_.Remove(passed_);
  }

 private:
  Record FirstRecord(int64_t key, const uint32_t* steps) const {
    const auto slice = static_cast<uint16_t>(keys_.slices[key]);
    return {keys_.ids[key], keys_.shows[key], keys_.clicks[key], steps[slice], slice, 0};
  }

  void CountWaiting(const uint32_t* steps) {
    added_.clear();
    waiting_.index->Find(newcomers_.size(), [&](int64_t at) { return keys_.At(newcomers_[at]); }, [&](int64_t at, int32_t row) {
      if (row >= 0) return waiting_.Count(keys_, newcomers_[at], row, steps);
      added_.push_back(waiting_.Add(newcomers_[at], FirstRecord(newcomers_[at], steps)));
    });
    waiting_.index->Add(added_.data(), added_.size());
  }

  bool Lucky(const Record& record) const {
    if (entry_.probability >= 1) return true;
    const int32_t stream = 0;
    const uint64_t counter = Mix(record.id) + record.last_step;
    float draw;
    DrawRows(entry_.stream_key, &stream, &counter, 1, 0, 1, &draw);
    return draw < 1 - std::pow(1 - entry_.probability, static_cast<double>(record.shows));
  }

  IdRows kept_, waiting_;
  Entry entry_;
  Keys keys_;
  bool* admitted_;
  std::vector<int64_t> newcomers_;
  std::vector<int32_t> added_, passed_;
};

}  // namespace slotgraph
