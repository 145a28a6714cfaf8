// Taking and merging the changes to a table's rows, in geo training. executor/tables/merging.py holds the references.
#include <algorithm>
#include <cstring>
#include <limits>

#include "arrays.h"
#include "prefetch.h"
#include "simd.h"
#include "smoothing.h"

namespace slotgraph::tables {
namespace {

using Rows = Array<const int32_t>;
// A table's column and width, its stamps' column, its average's or 0, its first step, momentum and decay.
using LazyFields = std::tuple<int64_t, int64_t, int64_t, int64_t, int32_t, double, double>;
using ColumnFields = std::tuple<std::vector<LazyFields>, Array<const float>>;
template <typename T>
using ListFields = std::tuple<Rows, Rows, Array<T>>;

constexpr int32_t kNoRow = std::numeric_limits<int32_t>::max();
constexpr int64_t kRowsAhead = 12;
constexpr size_t kRowsAtOnce = 64;

inline uint16_t Narrowed(float value) {  // to the nearest bfloat16
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline float Widened(uint16_t half) {
  const uint32_t bits = uint32_t{half} << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// Goes through rows in increasing order. Each has its values at a place of its own.
template <typename T>
struct List {
  explicit List(const ListFields<T>& fields)
      : rows(std::get<0>(fields).data()), end(rows + std::get<0>(fields).size()), places(std::get<1>(fields).data()),
        values(std::get<2>(fields).data()), width(std::get<2>(fields).shape(1)) {}

  int32_t Row() const { return rows < end ? *rows : kNoRow; }
  T* Values(int64_t ahead = 0) const { return values + places[ahead] * width; }
  bool HasAhead() const { return end - rows > kRowsAhead; }
  void Next() { ++rows, ++places; }

  const int32_t *rows, *end, *places;
  T* values;
  int64_t width;
};

class Columns {
 public:
  explicit Columns(const ColumnFields& fields)
      : width(std::get<1>(fields).size()), lazy_(std::get<0>(fields)), floors_(std::get<1>(fields).data()) {
    for (const LazyFields& each : lazy_) smoothings_.push_back(Smoothing::Of(std::get<5>(each), std::get<6>(each)));
  }

  void CatchUp(float* row, int32_t steps) const {
    for (size_t at = 0; at < lazy_.size(); ++at) {
      const auto [first, size, stamp, average, first_step, momentum, decay] = lazy_[at];
      const Factors factors = smoothings_[at]->After(StepsSince(row + stamp, steps - first_step));
      Stamp(row + stamp, steps - first_step);
      float* __restrict weights = row + first;
      if (float* __restrict averages = row + average; average) {
        for (int64_t column = 0; column < size; ++column) averages[column] = factors.average * averages[column] + factors.share * weights[column];
      }
      for (int64_t column = 0; column < size; ++column) weights[column] *= factors.weight;
    }
  }

  // The row itself if nothing is lazy, or else a copy in `room`.
  const float* CaughtUp(const float* row, int32_t steps, float* room) const {
    if (lazy_.empty()) return row;
    std::copy_n(row, width, room);
    CatchUp(room, steps);
    return room;
  }

  float Changed(int64_t column, float base, float change) const {
    const float value = base + change, floor = floors_[column] * base;
    return (floors_[column] > 0) & (value < floor) ? floor : value;
  }

  const int64_t width;

 private:
  const std::vector<LazyFields>& lazy_;
  const float* const floors_;
  std::vector<std::shared_ptr<const Smoothing>> smoothings_;
};

void TakeChanges(Array<float> table, ListFields<float> journal, ColumnFields fields, int32_t steps, Array<uint16_t> changes) {
  nb::gil_scoped_release release;
  const Columns columns(fields);
  const int64_t width = columns.width;
  Vectorised([&](auto) {
    uint16_t* __restrict change = changes.data();
    for (List<float> before(journal); before.Row() != kNoRow; before.Next(), change += width) {
      if (before.HasAhead()) Prefetch(table.data() + before.rows[kRowsAhead] * width, width), Prefetch(before.Values(kRowsAhead), width);
      float *__restrict row = table.data() + before.Row() * width, *__restrict base = before.Values();
      columns.CatchUp(row, steps), columns.CatchUp(base, steps);
#pragma GCC ivdep
      for (int64_t column = 0; column < width; ++column) {
        change[column] = Narrowed(row[column] - base[column]);
        row[column] = columns.Changed(column, base[column], Widened(change[column]));
      }
    }
  });
}

// A row; its values when this round began, if it was trained since; those that the changes apply to; and their number.
struct Found {
  float *row, *start;
  const float* base;
  size_t count;
};

void MergeChanges(Array<float> table, const std::vector<ListFields<const uint16_t>>& given, size_t own, ListFields<float> sent_fields,
                  ListFields<float> moved_fields, ColumnFields fields, Array<const float> scales, int32_t then, int32_t now) {
  nb::gil_scoped_release release;
  const Columns columns(fields);
  const int64_t width = columns.width;
  // `TakeChanges` has then left the rows that no other worker trained as they should be.
  const bool skips_own = std::all_of(scales.data(), scales.data() + width, [](float scale) { return scale == 1; });
  std::vector<List<const uint16_t>> versions(given.begin(), given.end());
  std::vector<const uint16_t*> changes;
  std::vector<float> rooms(3 * width);
  Vectorised([&](auto) {
    List<float> sent(sent_fields), moved(moved_fields);
    float *__restrict const merged = rooms.data(), *const room = merged + width;
    // A first pass finds some rows' values and asks for their memory. A second merges them.
    for (std::vector<Found> found;; found.clear(), changes.clear()) {
      while (found.size() < kRowsAtOnce) {
        int32_t number = kNoRow;
        for (size_t at = 0; at < versions.size(); ++at) number = at == own && skips_own ? number : std::min(number, versions[at].Row());
        if (number == kNoRow) break;
        while (sent.Row() < number) sent.Next(), versions[own].Next();
        while (moved.Row() < number) moved.Next();
        float *const row = table.data() + number * width, *const start = moved.Row() == number ? moved.Values() : nullptr;
        const float* base = start ? start : row;
        if (sent.Row() == number) Prefetch(base = sent.Values(), width), sent.Next();
        Prefetch(row, width);
        if (start) Prefetch(start, width);
        const size_t earlier = changes.size();
        for (List<const uint16_t>& each : versions) {
          if (each.Row() == number) changes.push_back(each.Values()), PrefetchLine(changes.back()), each.Next();
        }
        found.push_back({row, start, base, changes.size() - earlier});
      }
      if (found.empty()) return;
      const uint16_t* const* change = changes.data();
      for (auto [row, start, base, count] : found) {
        std::fill_n(merged, width, 0.0f);
        for (const uint16_t* const* end = change + count; change != end; ++change) {
          for (int64_t column = 0; column < width; ++column) merged[column] += Widened((*change)[column]);
        }
        const float* scale = scales.data() + (count - 1) * width;
        float* const result = start ? merged : row;
        base = columns.CaughtUp(base, then, room);
#pragma GCC ivdep
        for (int64_t column = 0; column < width; ++column) result[column] = columns.Changed(column, base[column], scale[column] * merged[column]);
        if (!start) continue;
        const float *earlier = columns.CaughtUp(start, now, room), *later = columns.CaughtUp(merged, now, room + width);
        columns.CatchUp(row, now);
#pragma GCC ivdep
        for (int64_t column = 0; column < width; ++column) row[column] = columns.Changed(column, later[column], row[column] - earlier[column]);
        std::copy_n(merged, width, start);
      }
    }
  });
}

// Sets the rows' bits, and lists those whose bits were clear. Returns their number.
size_t MarkRows(Array<uint8_t> bits, Rows rows, Array<int32_t> fresh) {
  uint8_t* const marks = bits.data();
  int32_t* const listed = fresh.data();
  const int32_t *const first = rows.data(), *const end = first + rows.size();
  size_t count = 0;
  for (const int32_t* at = first; at != end; ++at) {
    __builtin_prefetch(marks + (at[std::min<ptrdiff_t>(48, end - 1 - at)] >> 3));
    const int32_t row = listed[count] = *at;
    count += !(marks[row >> 3] >> (row & 7) & 1);
    marks[row >> 3] |= 1 << (row & 7);
  }
  return count;
}

}  // namespace
}  // namespace slotgraph::tables

void BindMerging(nb::module_& module) {
  using namespace slotgraph::tables;
  const auto exact = [](const char* name) { return nb::arg(name).noconvert(); };
  module.def("take_changes", &TakeChanges, exact("table"), exact("journal"), nb::arg("columns"), nb::arg("steps"), exact("changes"));
  module.def("merge_changes", &MergeChanges, exact("table"), nb::arg("versions"), nb::arg("own"), exact("sent"), exact("moved"),
             nb::arg("columns"), nb::arg("scales"), nb::arg("then"), nb::arg("now"));
  module.def("mark_rows", &MarkRows, exact("bits"), nb::arg("rows"), exact("fresh"));
}
