// Counts keys for a vocabulary. Reference: executor/data/features/fit/counting.py.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "base/prefetch.h"
#include "features/extracted.h"

namespace slotgraph {

struct Tally {
  uint64_t key, count, first;  // `first` orders keys by their first appearance
};

constexpr int kPartitionBits = 12;

inline uint64_t PartitionHash(uint64_t key) { return (key ^ key >> 32) * 0x9E3779B97F4A7C15; }

// An allocator that asks for huge pages. Each count is a random access, which with small pages would miss the TLB too.
template <typename T>
struct HugePages : std::allocator<T> {
  static constexpr size_t kBytes = 2 << 20;

  template <typename U>
  struct rebind {
    using other = HugePages<U>;
  };

  T* allocate(size_t count) {
    if (count * sizeof(T) < kBytes) return std::allocator<T>::allocate(count);
    void* memory = mmap(nullptr, Rounded(count), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    madvise(memory, Rounded(count), MADV_HUGEPAGE);
#endif
    return static_cast<T*>(memory);
  }

  void deallocate(T* memory, size_t count) {
    count * sizeof(T) < kBytes ? std::allocator<T>::deallocate(memory, count) : void(munmap(memory, Rounded(count)));
  }

  static size_t Rounded(size_t count) { return (count * sizeof(T) + kBytes - 1) / kBytes * kBytes; }
};

class KeyCounts {
 public:
  explicit KeyCounts(uint64_t first = 0) : first_(first) {}

  size_t size() const { return size_; }

  void Add(const Tally* tallies, size_t count) {
    if (2 * (size_ + count) > cells_.size()) Grow(2 * (size_ + count));
    Tally* const cells = cells_.data();
    const size_t mask = cells_.size() - 1;
    size_t size = size_;
    for (size_t at = 0; at < count; ++at) {
      const Tally* later = cells + Home(tallies[std::min(at + kAhead, count - 1)].key);
      PrefetchLine(later), PrefetchLine(&later->first);
      const Tally tally = tallies[at];
      size_t place = Home(tally.key);
      // Whether a key is new can't be predicted, so only a collision may branch.
      while (std::min(cells[place].count, cells[place].key ^ tally.key) != 0) place = (place + 1) & mask;
      Tally& cell = cells[place];
      size += cell.count == 0;
      cell = {tally.key, cell.count + tally.count, std::min(cell.first, tally.first)};
    }
    size_ = size;
  }

  // Counts a column's items from `begin` to `end`. `position` is past all earlier items of the data.
  void Add(const ExtractedColumn& column, size_t begin, size_t end, uint64_t position) {
    std::vector<uint32_t> counts(column.values), order(column.values + 1);
    size_t distinct = 0;
    column.WithCodes([&](auto code_of) {
      uint32_t *const count_of = counts.data(), *const codes = order.data();
      size_t found = 0, skipped = 0;
      // Codes are nearly always numbered in the order of their first appearance already.
      for (size_t item = begin; item < end; ++item) {
        const size_t code = code_of(item);
        ++count_of[code], skipped |= code > found, found += code == found;
      }
      std::iota(codes, codes + found, 0);
      if (skipped) {
        std::vector<uint8_t> seen(column.values);
        found = 0;
        for (size_t item = begin; item < end; ++item) {
          const size_t code = codes[found] = code_of(item);
          found += !std::exchange(seen[code], 1);
        }
      }
      distinct = found;
    });
    std::vector<Tally> tallies(distinct);
    size_t present = 0;
    for (size_t at = 0; at < distinct; ++at) {
      const uint64_t key = column.Value(order[at]);
      tallies[present] = {key, counts[order[at]], first_ + position + at};
      present += key != kMissingKey;
    }
    Add(tallies.data(), present);
  }

  // Returns the keys that were counted at least `least` times, in no order.
  std::vector<Tally> Frequent(uint64_t least) const {
    std::vector<Tally> tallies(size_ + 1);
    size_t count = 0;
    for (const Tally& cell : cells_) tallies[count] = cell, count += cell.count >= std::max<uint64_t>(least, 1);
    tallies.resize(count);
    return tallies;
  }

  // Removes all the tallies, and returns them sorted by partition. `edges` says where each partition starts.
  std::vector<Tally> Drain(std::vector<int64_t>* edges) {
    const std::vector<Tally> all = Frequent(1);
    cells_ = Table(), size_ = 0;
    const auto partition = [](const Tally& tally) { return PartitionHash(tally.key) >> (64 - kPartitionBits); };
    edges->assign((1 << kPartitionBits) + 2, 0);
    for (const Tally& tally : all) ++(*edges)[partition(tally) + 2];
    std::partial_sum(edges->begin(), edges->end(), edges->begin());
    std::vector<Tally> sorted(all.size());
    for (const Tally& tally : all) sorted[(*edges)[partition(tally) + 1]++] = tally;
    edges->pop_back();
    return sorted;
  }

 private:
  using Table = std::vector<Tally, HugePages<Tally>>;
  static constexpr size_t kAhead = 24;

  // This hash is unrelated to the partition's, since keys are merged a few partitions at a time.
  size_t Home(uint64_t key) const { return (key ^ key >> 29) * 0xbf58476d1ce4e5b9 >> shift_; }

  void Grow(size_t least) {
    size_t size = 16;
    while (size < least) size *= 2;
    Table old(size, Tally{0, 0, UINT64_MAX});
    old.swap(cells_);
    shift_ = 64 - __builtin_ctzll(cells_.size());
    for (const Tally& tally : old) {
      if (!tally.count) continue;
      size_t place = Home(tally.key);
      while (cells_[place].count) place = (place + 1) & (cells_.size() - 1);
      cells_[place] = tally;
    }
  }

  Table cells_;  // a count of 0 marks a free cell
  size_t size_ = 0;
  int shift_ = 0;
  uint64_t first_;
};

}  // namespace slotgraph
