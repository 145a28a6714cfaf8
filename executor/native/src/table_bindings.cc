#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "bags.h"
#include "draws.h"
#include "kernels.h"
#include "key_index.h"
#include "prefetch.h"
#include "range.h"
#include "update_rules.h"

namespace nb = nanobind;

namespace slotgraph {
namespace {

template <typename T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

// The fields of executor/tables/bags.py's SlotIds.
using SlotFields = std::tuple<Array<const uint64_t>, std::optional<Array<const int64_t>>,
                              std::optional<Array<const float>>, int64_t, int, uint64_t, int32_t,
                              std::optional<uint64_t>, float, std::optional<Array<const float>>>;

// The fields of executor/tables/keys.py's Keys.
using KeyFields = std::tuple<Array<int32_t>, Array<uint64_t>, Array<float>, Array<float>>;

Keys KeysOf(const KeyFields& fields) {
  const auto& [slices, ids, shows, clicks] = fields;
  return {slices.data(), ids.data(), shows.data(), clicks.data()};
}

template <typename T>
T* OfStep(const Array<T>& stacked, size_t step) {
  return stacked.data() + step * stacked.shape(1);
}

// Handing the interpreter to another thread and back takes longer than a small batch's ids do.
class ReleasedFor {
 public:
  explicit ReleasedFor(int64_t ids) {
    if (ids > 8192) release_.emplace();
  }

 private:
  std::optional<nb::gil_scoped_release> release_;
};

class BagReader {
 public:
  explicit BagReader(std::vector<SlotFields> fields) : fields_(std::move(fields)) {
    for (const auto& [ids, offsets, weights, per_row, pooling, last_id, base, padding, shows, clicks] : fields_) {
      slots_.push_back({ids.data(), offsets ? offsets->data() : nullptr, weights ? weights->data() : nullptr, per_row,
                        static_cast<Pooling>(pooling), last_id, base, padding, shows,
                        clicks ? clicks->data() : nullptr});
      bags_per_row_ += slots_.back().pooling == Pooling::kNone ? per_row : 1;
    }
  }

  int64_t Count(int64_t start, int64_t stop) const {
    int64_t count = 0;
    for (const SlotIds& slot : slots_) count += slot.Start(stop) - slot.Start(start);
    return count;
  }

  using Place = std::pair<size_t, int64_t>;  // of a bad id

  std::optional<Place> Fill(int64_t start, int64_t stop, Array<int32_t> rows, Array<int32_t> offsets,
                            std::optional<Array<float>> weights, std::optional<KeyFields> keys) const {
    const ReleasedFor released(rows.size());
    return FillPadded({start, stop}, rows.data(), rows.size(), offsets.data(), offsets.size(),
                      weights ? weights->data() : nullptr, keys ? KeysOf(*keys) : Keys{});
  }

  std::optional<std::pair<size_t, Place>> FillSteps(const std::vector<int64_t>& starts, const std::vector<int64_t>& stops,
                                                    Array<int32_t> rows, Array<int32_t> offsets,
                                                    std::optional<Array<float>> weights) const {
    const ReleasedFor released(rows.size());
    for (size_t step = 0; step < starts.size(); ++step) {
      const auto bad = FillPadded({starts[step], stops[step]}, OfStep(rows, step), rows.shape(1), OfStep(offsets, step),
                                  offsets.shape(1), weights ? OfStep(*weights, step) : nullptr, Keys{});
      if (bad) return std::pair{step, *bad};
    }
    return std::nullopt;
  }

 private:
  std::optional<Place> FillPadded(Range examples, int32_t* rows, int64_t capacity, int32_t* offsets, int64_t offset_count,
                                  float* weights, Keys keys) const {
    const auto fill = keys.ids ? FillBags<true> : FillBags<false>;
    const auto bad = fill(slots_, examples.begin, examples.end, rows, offsets, weights, keys);
    if (bad) return std::pair{bad->slot, bad->position};
    int32_t* last = offsets + examples.size() * bags_per_row_;
    std::fill(last + 1, offsets + offset_count, *last);
    std::fill(rows + *last, rows + capacity, 0);
    if (weights) std::fill(weights + *last, weights + capacity, 0.0f);
    return std::nullopt;
  }

  std::vector<SlotFields> fields_;  // keeps the arrays alive
  std::vector<SlotIds> slots_;
  int64_t bags_per_row_ = 0;
};

using RowLookup = std::tuple<Array<const int32_t>, int64_t, Array<int32_t>>;  // rows, how many, positions

int32_t Deduplicate(const std::vector<RowLookup>& lookups, Array<int32_t> distinct) {
  int64_t total = 0;
  for (const auto& lookup : lookups) total += std::get<1>(lookup);
  const ReleasedFor released(total);
  Deduplicator deduplicator(total, distinct.data());
  for (const auto& [rows, count, positions] : lookups) {
    deduplicator.Add(rows.data(), count, positions.data());
    std::fill(positions.data() + count, positions.data() + positions.size(), 0);
  }
  return deduplicator.size();
}

using StackedLookup = std::tuple<Array<const int32_t>, Array<const int32_t>, Array<int32_t>>;  // rows, offsets, positions

std::vector<int32_t> DeduplicateSteps(const std::vector<StackedLookup>& lookups, Array<int32_t> distinct) {
  size_t most = 0;
  for (const auto& lookup : lookups) most += std::get<0>(lookup).shape(1);
  const ReleasedFor released(most * distinct.shape(0));
  const std::unique_ptr<int32_t[]> room(new int32_t[most]);
  std::vector<int32_t> counts;
  for (size_t step = 0; step < distinct.shape(0); ++step) {
    const auto ids = [step](const Array<const int32_t>& offsets) { return OfStep(offsets, step + 1)[-1]; };
    int64_t total = 0;
    for (const auto& lookup : lookups) total += ids(std::get<1>(lookup));
    Deduplicator deduplicator(total, room.get());
    for (const auto& [rows, offsets, positions] : lookups) {
      deduplicator.Add(OfStep(rows, step), ids(offsets), OfStep(positions, step));
      std::fill(OfStep(positions, step) + ids(offsets), OfStep(positions, step + 1), 0);
    }
    counts.push_back(deduplicator.size());
    const size_t kept = std::min<size_t>(counts.back(), distinct.shape(1));
    std::fill(std::copy_n(room.get(), kept, OfStep(distinct, step)), OfStep(distinct, step + 1), 0);
  }
  return counts;
}

int32_t NumberKeys(const std::vector<std::tuple<KeyFields, int64_t, Array<int32_t>>>& lookups, KeyFields distinct) {
  nb::gil_scoped_release release;
  int64_t total = 0;
  for (const auto& lookup : lookups) total += std::get<1>(lookup);
  KeyNumbering numbering(total, KeysOf(distinct));
  for (const auto& [keys, count, positions] : lookups) numbering.Add(KeysOf(keys), count, positions.data());
  return numbering.size();
}

// to[to_rows] = from[from_rows]. Either may be far larger than the caches.
void CopyRows(Array<float> to, Array<const int32_t> to_rows, Array<const float> from, Array<const int32_t> from_rows) {
  nb::gil_scoped_release release;
  const int64_t width = to.shape(1), count = to_rows.size(), distance = PrefetchDistance(width) / 2;
  const auto target = [&](int64_t at) { return to.data() + to_rows.data()[at] * width; };
  const auto source = [&](int64_t at) { return from.data() + from_rows.data()[at] * width; };
  for (int64_t first = 0; first < count + distance; first += distance) {
    for (int64_t at = first; at < std::min(first + distance, count); ++at) Prefetch(target(at), width), Prefetch(source(at), width);
    for (int64_t at = first - distance; at >= 0 && at < std::min(first, count); ++at) std::copy_n(source(at), width, target(at));
  }
}

class BoundKeyIndex {
 public:
  BoundKeyIndex(Array<uint8_t> records, Array<uint32_t> cells)
      : records_(records),
        cells_(cells),
        index_(reinterpret_cast<Record*>(records.data()), records.size() / sizeof(Record), cells.data(), cells.size()) {}

  void Find(KeyFields keys, Array<const uint32_t> steps, Array<int32_t> rows) {
    nb::gil_scoped_release release;
    index_.Find(KeysOf(keys), rows.size(), steps.size() ? steps.data() : nullptr, rows.data());
  }

  void Add(Array<const int32_t> rows) {
    nb::gil_scoped_release release;
    index_.Add(rows.data(), rows.size());
  }

  void Insert(KeyFields keys, Array<const uint32_t> steps, Array<const int32_t> rows) {
    index_.Insert(KeysOf(keys), steps.data(), rows.data(), rows.size());
  }

  void Remove(Array<const int32_t> rows) {
    nb::gil_scoped_release release;
    index_.Remove(rows.data(), rows.size());
  }

 private:
  Array<uint8_t> records_;  // keeps them alive
  Array<uint32_t> cells_;
  KeyIndex index_;
};

}  // namespace
}  // namespace slotgraph

void BindTables(nb::module_& module) {
  using namespace slotgraph;
  nb::class_<BagReader>(module, "BagReader")
      .def(nb::init<std::vector<SlotFields>>())
      .def("count", &BagReader::Count)
      .def("fill", &BagReader::Fill, nb::arg("start"), nb::arg("stop"), nb::arg("rows").noconvert(),
           nb::arg("offsets").noconvert(), nb::arg("weights").noconvert().none(),
           nb::arg("keys").noconvert().none())
      .def("fill_steps", &BagReader::FillSteps, nb::arg("starts"), nb::arg("stops"), nb::arg("rows").noconvert(),
           nb::arg("offsets").noconvert(), nb::arg("weights").noconvert().none());
  module.def("deduplicate_steps", &DeduplicateSteps, nb::arg("lookups").noconvert(), nb::arg("distinct").noconvert());
  module.def("deduplicate", &Deduplicate, nb::arg("lookups").noconvert(), nb::arg("distinct").noconvert());
  module.def("number_keys", &NumberKeys, nb::arg("lookups").noconvert(), nb::arg("distinct").noconvert());
  module.def("copy_rows", &CopyRows, nb::arg("to").noconvert(), nb::arg("to_rows"), nb::arg("from").noconvert(), nb::arg("from_rows"));
  nb::class_<BoundKeyIndex>(module, "KeyIndex")
      .def(nb::init<Array<uint8_t>, Array<uint32_t>>(), nb::arg("records").noconvert(), nb::arg("cells").noconvert())
      .def("find", &BoundKeyIndex::Find, nb::arg("keys").noconvert(), nb::arg("steps").noconvert(),
           nb::arg("rows").noconvert())
      .def("add", &BoundKeyIndex::Add, nb::arg("rows").noconvert())
      .def("insert", &BoundKeyIndex::Insert)
      .def("remove", &BoundKeyIndex::Remove, nb::arg("rows").noconvert());
  module.def("draw_rows", [](Array<const uint32_t> keys, Array<const int32_t> slices, Array<const uint64_t> ids,
                             uint32_t first, Array<float> values) {
    DrawRows(keys.data(), slices.data(), ids.data(), ids.size(), first, values.shape(1), values.data());
  });
  module.def("limit_lanes", [](int lanes) { most_lanes = lanes; });

  nb::dict handlers;
  handlers["slotgraph_pull"] = nb::capsule(reinterpret_cast<void*>(SlotgraphPull));
  handlers["slotgraph_row_gradients"] = nb::capsule(reinterpret_cast<void*>(SlotgraphRowGradients));
  handlers["slotgraph_check_row_gradients"] = nb::capsule(reinterpret_cast<void*>(SlotgraphCheckRowGradients));
  handlers["slotgraph_push"] = nb::capsule(reinterpret_cast<void*>(SlotgraphPush));
  handlers["slotgraph_reserve"] = nb::capsule(reinterpret_cast<void*>(SlotgraphReserve));
  handlers["slotgraph_sums_of_squares"] = nb::capsule(reinterpret_cast<void*>(SlotgraphSumsOfSquares));
  handlers["slotgraph_update_dense"] = nb::capsule(reinterpret_cast<void*>(SlotgraphUpdateDense));
  handlers["slotgraph_multiply"] = nb::capsule(reinterpret_cast<void*>(SlotgraphMultiply));
  handlers["slotgraph_before_activation"] = nb::capsule(reinterpret_cast<void*>(SlotgraphBeforeActivation));
  handlers["slotgraph_moments"] = nb::capsule(reinterpret_cast<void*>(SlotgraphMoments));
  handlers["slotgraph_moments_gradient"] = nb::capsule(reinterpret_cast<void*>(SlotgraphMomentsGradient));
  handlers["slotgraph_unstack"] = nb::capsule(reinterpret_cast<void*>(SlotgraphUnstack));
  module.attr("ffi_handlers") = handlers;

  nb::dict rules;
  ForEachRule([&](int number, auto rule) { rules[decltype(rule)::kName] = number; });
  module.attr("update_rules") = rules;
}
