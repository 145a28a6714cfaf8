// Computes and merges the changes to a table's rows in geo training. Reference: executor/tables/merging.py.
#include <algorithm>
#include <cstring>
#include <limits>

#include "base/prefetch.h"
#include "base/simd.h"
#include "bindings/arrays.h"
#include "tables/smoothing.h"

namespace slotgraph::tables {
namespace {

using Rows = Array<const int32_t>;
// The fields of merging.py's LazyColumns: a table's column and width, its stamps' column, its average's column or 0,
// and its first step, momentum and decay.
using LazyFields = std::tuple<int64_t, int64_t, int64_t, int64_t, int32_t, double, double>;
using ColumnFields = std::tuple<std::vector<LazyFields>, Array<const float>>;
template <typename T>
using ListFields = std::tuple<Rows, Rows, Array<T>>;

constexpr int32_t kNoRow = std::numeric_limits<int32_t>::max();
constexpr int64_t kRowsAhead = 32;

// Vector types for the bits of N floats, and of N bfloat16 values at any alignment.
template <int N>
struct Bits {
  typedef uint32_t Wholes __attribute__((vector_size(4 * N)));
  typedef uint16_t Halves __attribute__((vector_size(2 * N), aligned(2), may_alias));
};

// Rounds `values` to the nearest bfloat16 in place, and writes their bits to `halves`.
template <typename Vector, typename Its = Bits<sizeof(Vector) / sizeof(float)>>
void Round(Vector& values, uint16_t* halves) {
  typename Its::Wholes bits;
  std::memcpy(&bits, &values, sizeof bits);
  bits = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
  *reinterpret_cast<typename Its::Halves*>(halves) = __builtin_convertvector(bits >> 16, typename Its::Halves);
  std::memcpy(&values, &bits, sizeof bits);
}

template <typename Vector, typename Its = Bits<sizeof(Vector) / sizeof(float)>>
void AddHalves(Vector& sum, const uint16_t* halves) {
  const auto bits = __builtin_convertvector(*reinterpret_cast<const typename Its::Halves*>(halves), typename Its::Wholes) << 16;
  Vector values;
  std::memcpy(&values, &bits, sizeof bits);
  sum += values;
}

// A cursor over a RowList: rows in increasing order, each with its values at its own place.
template <typename T>
struct List {
  explicit List(const ListFields<T>& fields)
      : rows(std::get<0>(fields).data()), end(rows + std::get<0>(fields).size()), places(std::get<1>(fields).data()),
        values(std::get<2>(fields).data()), width(std::get<2>(fields).shape(1)) {}

  int32_t Row() const { return rows < end ? *rows : kNoRow; }
  T* Values(int64_t ahead = 0) const { return values + places[ahead] * width; }
  bool HasAhead() const { return end - rows > kRowsAhead; }
  void Next() { ++rows, ++places; }

  // If `row` is the next row, returns its values and moves past it. If not, returns `otherwise`.
  T* Take(int32_t row, T* otherwise) {
    if (rows == end) return otherwise;
    PrefetchLine(rows + 64), PrefetchLine(places + 64);
    const bool is_next = *rows == row;
    T* const choices[] = {otherwise, Values()};
    rows += is_next, places += is_next;
    return choices[is_next];
  }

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

  // Returns a copy of the row in `room`, brought up to `steps`, or the row itself if no table is lazy.
  const float* CaughtUp(const float* row, int32_t steps, float* room) const {
    if (lazy_.empty()) return row;
    std::copy_n(row, width, room);
    CatchUp(room, steps);
    return room;
  }

  // Replaces `change` by base + change, but no less than the column's floor.
  template <typename Lanes, typename Vector>
  void Apply(Lanes lanes, int64_t column, const float* base, Vector& change) const {
    const Vector share = lanes.At(floors_ + column), value = lanes.At(base + column) + change;
    const Vector floor = share > 0 ? share * lanes.At(base + column) : value;
    change = value < floor ? floor : value;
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
  Vectorised([&](auto widest) {
    uint16_t* halves = changes.data();
    for (List<float> before(journal); before.Row() != kNoRow; before.Next(), halves += width) {
      if (before.HasAhead()) Prefetch(table.data() + before.rows[kRowsAhead] * width, width), Prefetch(before.Values(kRowsAhead), width);
      float *const row = table.data() + before.Row() * width, *const base = before.Values();
      columns.CatchUp(row, steps), columns.CatchUp(base, steps);
      ForVectors(widest, 0, width, [&](auto lanes, int64_t column) {
        typename decltype(lanes)::Vector change = lanes.At(row + column) - lanes.At(base + column);
        Round(change, halves + column);
        columns.Apply(lanes, column, base, change);
        lanes.At(row + column) = change;
      });
    }
  });
}

// What merging one row reads and writes.
struct Found {
  float *row, *start;  // `start` has the row's values when this round began, or is null if it wasn't trained since
  const float* base;   // what the changes apply to
  std::vector<const uint16_t*> changes;
  size_t count;  // how many workers changed the row
};

// Merge-joins the workers' sorted lists. Which lists have a row can't be predicted, so it avoids branching on that.
class Join {
 public:
  // With `skips_own`, it leaves out the rows that this worker alone has trained.
  Join(Array<float> table, const std::vector<ListFields<const uint16_t>>& given, size_t own, bool skips_own,
       const ListFields<float>& sent, const ListFields<float>& moved)
      : table_(table.data()), width_(table.shape(1)), versions_(given.begin(), given.end()), own_(own), skips_own_(skips_own),
        sent_(sent), moved_(moved) {}

  bool Next(Found& found) {
    for (;;) {
      int32_t number = kNoRow;
      for (const auto& each : versions_) number = std::min(number, each.Row());
      if (number == kNoRow) return false;
      const bool is_own = versions_[own_].Row() == number;
      size_t count = 0;
      for (auto& each : versions_) count += (found.changes[count] = each.Take(number, nullptr)) != nullptr;
      if (skips_own_ & is_own & (count == 1)) {
        sent_.Next();
        continue;
      }
      while (moved_.Row() < number) moved_.Next();
      found.row = table_ + number * width_, found.start = moved_.Take(number, nullptr), found.count = count;
      found.base = sent_.Take(number, found.start ? found.start : found.row);
      return true;
    }
  }

 private:
  float* const table_;
  const int64_t width_;
  std::vector<List<const uint16_t>> versions_;
  const size_t own_;
  const bool skips_own_;
  List<float> sent_, moved_;
};

void MergeChanges(Array<float> table, const std::vector<ListFields<const uint16_t>>& given, size_t own, ListFields<float> sent,
                  ListFields<float> moved, ColumnFields fields, Array<const float> scales, int32_t then, int32_t now) {
  nb::gil_scoped_release release;
  const Columns columns(fields);
  const int64_t width = columns.width;
  // With scales of 1, `TakeChanges` has already given the merged values to rows that no other worker trained.
  const bool skips_own = std::all_of(scales.data(), scales.data() + width, [](float scale) { return scale == 1; });
  Join join(table, given, own, skips_own, sent, moved);
  std::vector<Found> queue(kRowsAhead);  // rows that are being prefetched
  for (Found& each : queue) each.changes.resize(given.size());
  std::vector<float> rooms(3 * width);
  Vectorised([&](auto widest) {
    float *const merged = rooms.data(), *const room = merged + width;
    for (size_t done = 0, joined = 0;; ++done) {
      for (; joined < done + kRowsAhead && join.Next(queue[joined % kRowsAhead]); ++joined) {
        const Found& later = queue[joined % kRowsAhead];
        Prefetch(later.row, width), Prefetch(later.base, width);
        if (later.start) Prefetch(later.start, width);
        for (size_t at = 0; at < later.count; ++at) Prefetch(reinterpret_cast<const float*>(later.changes[at]), (width + 1) / 2);
      }
      if (done == joined) return;
      const Found& found = queue[done % kRowsAhead];
      float *const row = found.row, *const start = found.start, *const result = start ? merged : row;
      const uint16_t *const *const changes = found.changes.data(), *const *const end = changes + found.count;
      const float *scale = scales.data() + (found.count - 1) * width, *base = columns.CaughtUp(found.base, then, room);
      ForVectors(widest, 0, width, [&](auto lanes, int64_t column) {
        typename decltype(lanes)::Vector value = {};
        for (auto each = changes; each != end; ++each) AddHalves(value, *each + column);
        value *= lanes.At(scale + column);
        columns.Apply(lanes, column, base, value);
        lanes.At(result + column) = value;
      });
      if (!start) continue;
      const float *earlier = columns.CaughtUp(start, now, room), *later = columns.CaughtUp(merged, now, room + width);
      columns.CatchUp(row, now);
      ForVectors(widest, 0, width, [&](auto lanes, int64_t column) {
        typename decltype(lanes)::Vector value = lanes.At(row + column) - lanes.At(earlier + column);
        columns.Apply(lanes, column, later, value);
        lanes.At(row + column) = value, lanes.At(start + column) = lanes.At(merged + column);
      });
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
