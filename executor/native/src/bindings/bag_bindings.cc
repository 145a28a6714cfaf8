// Bindings that fill a window's bags, number their ids, and give them rows. Reference: executor/tables/bags.py.
#include "base/numbering.h"
#include "base/thread_pool.h"
#include "bindings/arrays.h"

namespace slotgraph::tables {
namespace {

// An array with a row for each part of a window. The rows may be strided, but each is contiguous.
template <typename T>
using ByPart = nb::ndarray<T, nb::ndim<2>, nb::device::cpu>;

// The fields of executor/tables/bags.py's SlotIds and BagArrays.
using SlotFields = std::tuple<Array<const uint64_t>, std::optional<Array<const int64_t>>,
                              std::optional<Array<const float>>, int64_t, int, uint64_t, int32_t,
                              std::optional<uint64_t>, float, std::optional<Array<const float>>>;
using BagFields = std::tuple<ByPart<int32_t>, ByPart<int32_t>, std::optional<ByPart<float>>, std::optional<ByPart<int32_t>>>;

template <typename T>
T* OfPart(const ByPart<T>& array, size_t part) {
  return array.data() + part * array.stride(0);
}

// One part's bags. `weights` and `positions` may be null.
struct PartBags {
  PartBags(const BagFields& fields, size_t part) {
    const auto& [all_rows, all_offsets, all_weights, all_positions] = fields;
    rows = OfPart(all_rows, part), offsets = OfPart(all_offsets, part);
    weights = all_weights ? OfPart(*all_weights, part) : nullptr;
    positions = all_positions ? OfPart(*all_positions, part) : nullptr;
    capacity = all_rows.shape(1), bags = all_offsets.shape(1) - 1;
  }

  int32_t ids() const { return offsets[bags]; }

  void Pad() const {
    std::fill(rows + ids(), rows + capacity, 0);
    if (weights) std::fill(weights + ids(), weights + capacity, 0.0f);
    if (positions) std::fill(positions + ids(), positions + capacity, 0);
  }

  int32_t *rows, *offsets, *positions;
  float* weights;
  int64_t capacity, bags;
};

int64_t MostIds(const std::vector<BagFields>& lookups, size_t parts) {
  int64_t most = 0;
  for (const BagFields& fields : lookups) most += parts * std::get<0>(fields).shape(1);
  return most;
}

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

  std::optional<BadId> Fill(int64_t start, int64_t stop, const PartBags& bags, Keys keys) const {
    const auto fill = keys.ids ? FillBags<true> : FillBags<false>;
    if (const auto bad = fill(slots_, start, stop, bags.rows, bags.offsets, bags.weights, keys)) return bad;
    int32_t* last = bags.offsets + (stop - start) * bags_per_row_;
    std::fill(last + 1, bags.offsets + bags.bags + 1, *last);
    bags.Pad();
    return std::nullopt;
  }

 private:
  std::vector<SlotFields> fields_;  // keeps the arrays alive
  std::vector<SlotIds> slots_;
  int64_t bags_per_row_ = 0;
};

// Returns scratch space for one part's keys, which stays in the cache from part to part.
Keys ScratchKeys(size_t count) {
  static thread_local std::vector<int32_t> slices;
  static thread_local std::vector<uint64_t> ids;
  static thread_local std::vector<float> counts;
  if (ids.size() <= count) slices.resize(count + 1), ids.resize(count + 1), counts.resize(2 * count + 2);
  return {slices.data(), ids.data(), counts.data(), counts.data() + ids.size()};
}

using Span = std::tuple<const BagReader*, int64_t, int64_t>;
using Place = std::tuple<size_t, size_t, size_t, int64_t>;  // of a bad id: lookup, part, slot and position

std::pair<std::vector<int64_t>, std::optional<Place>> FillWindow(const std::vector<BagFields>& lookups,
                                                                 const std::vector<std::vector<Span>>& spans,
                                                                 size_t together, std::optional<KeyFields> distinct, int64_t threads) {
  const ReleasedFor released(MostIds(lookups, spans[0].size()));
  const int64_t sets = spans[0].size() / together;
  std::vector<int64_t> edges(sets + 1);
  std::vector<std::optional<Place>> bad_ids(sets);
  const auto fill = [&](int64_t set) {
    std::optional<KeyNumbering> numbering;
    if (distinct) numbering.emplace(MostIds(lookups, together), KeysOf(*distinct).From(edges[set]));
    for (size_t lookup = 0; lookup < lookups.size(); ++lookup) {
      for (size_t part = set * together; part < (set + 1) * together; ++part) {
        const auto& [reader, start, stop] = spans[lookup][part];
        const PartBags bags(lookups[lookup], part);
        const Keys keys = numbering ? ScratchKeys(bags.capacity) : Keys{};
        if (const auto bad = reader->Fill(start, stop, bags, keys)) return void(bad_ids[set] = Place{lookup, part, bad->slot, bad->position});
        if (numbering) numbering->Add(keys, bags.ids(), bags.rows);
      }
    }
    if (numbering) edges[set + 1] = edges[set] + numbering->size();
  };
  // A set's keys start where the last set's end, so those go one by one.
  const bool is_shared = !distinct && std::min(threads, sets) > 1;
  if (Tasks tasks(sets, fill); is_shared) ThreadPool::Get().Run(tasks, std::min(threads, sets) - 1);
  for (int64_t set = 0; set < sets; ++set) {
    if (!is_shared) fill(set);
    if (bad_ids[set]) return {{edges.begin(), edges.begin() + set + 1}, bad_ids[set]};
  }
  return {edges, std::nullopt};
}

std::vector<int64_t> Deduplicate(const std::vector<BagFields>& lookups, size_t parts, size_t together, Array<int32_t> distinct) {
  const ReleasedFor released(MostIds(lookups, parts));
  std::vector<int64_t> edges{0};
  for (size_t first = 0; first < parts; first += together) {
    std::vector<PartBags> all;
    int64_t total = 0;
    for (size_t part = first; part < first + together; ++part) {
      for (const BagFields& fields : lookups) total += all.emplace_back(fields, part).ids();
    }
    int32_t* const own = distinct.data() + edges.back();
    if (all.size() == 1) {
      edges.push_back(edges.back() + NumberInOrder(all[0].rows, total, own, all[0].positions));
      continue;
    }
    static thread_local std::vector<int32_t> rows, positions;
    rows.clear(), positions.resize(total);
    for (const PartBags& bags : all) rows.insert(rows.end(), bags.rows, bags.rows + bags.ids());
    edges.push_back(edges.back() + NumberInOrder(rows.data(), total, own, positions.data()));
    const int32_t* next = positions.data();
    for (const PartBags& bags : all) std::copy_n(next, bags.ids(), bags.positions), next += bags.ids();
  }
  return edges;
}

int32_t NumberKeys(const std::vector<std::pair<KeyFields, Array<int32_t>>>& lookups, KeyFields distinct) {
  nb::gil_scoped_release release;
  KeyNumbering numbering(std::get<0>(distinct).size(), KeysOf(distinct));
  for (const auto& [keys, positions] : lookups) numbering.Add(KeysOf(keys), std::get<0>(keys).size(), positions.data());
  return numbering.size();
}

void AssignPresentRows(const PartBags& bags, const int32_t* key_rows) {
  if (bags.positions) std::copy_n(bags.rows, bags.ids(), bags.positions);
  for (int32_t at = 0, ids = bags.ids(); at < ids; ++at) bags.rows[at] = key_rows[bags.rows[at]];
}

// Replaces keys by rows, and drops the keys that have none. `ranks` has each key's place among those with a row.
void AssignSomeRows(const PartBags& bags, const int32_t* key_rows, const int32_t* ranks) {
  int32_t kept = 0;
  for (int64_t bag = 1, at = 0; bag <= bags.bags; ++bag) {
    for (; at < bags.offsets[bag]; ++at) {
      const int32_t key = bags.rows[at];
      bags.rows[kept] = key_rows[key];
      if (bags.positions) bags.positions[kept] = ranks[key];
      if (bags.weights) bags.weights[kept] = bags.weights[at];
      kept += key_rows[key] >= 0;
    }
    bags.offsets[bag] = kept;
  }
  bags.Pad();
}

std::vector<int32_t> AssignRows(const std::vector<BagFields>& lookups, size_t together, Array<const int32_t> key_rows,
                                Array<const float> shows, Array<const int64_t> edges, std::optional<ByPart<int32_t>> unique_rows) {
  const ReleasedFor released(MostIds(lookups, together * edges.size()));
  std::vector<int32_t> counts, ranks;
  for (size_t step = 0; step + 1 < edges.size(); ++step) {
    const int64_t begin = edges.data()[step], keys = edges.data()[step + 1] - begin;
    const int32_t* rows = key_rows.data() + begin;
    int32_t present = 0, trained = 0;
    for (int64_t key = 0; key < keys; ++key) {
      present += rows[key] >= 0;
      trained += (rows[key] >= 0) & (shows.data()[begin + key] > 0);
    }
    ranks.resize(keys);
    for (int32_t key = 0, rank = 0; key < keys && present < keys; rank += rows[key++] >= 0) ranks[key] = rank;
    for (size_t part = step * together; part < (step + 1) * together; ++part) {
      for (const BagFields& fields : lookups) {
        const PartBags bags(fields, part);
        present == keys ? AssignPresentRows(bags, rows) : AssignSomeRows(bags, rows, ranks.data());
      }
      if (!unique_rows) continue;
      int32_t* unique = OfPart(*unique_rows, part);
      present == keys ? std::copy_n(rows, keys, unique) : std::copy_if(rows, rows + keys, unique, [](int32_t row) { return row >= 0; });
      std::fill(unique + trained, unique + unique_rows->shape(1), 0);
    }
    counts.push_back(trained);
  }
  return counts;
}

}  // namespace
}  // namespace slotgraph::tables

void BindBags(nb::module_& module) {
  using namespace slotgraph::tables;
  const auto exact = [](const char* name) { return nb::arg(name).noconvert(); };
  nb::class_<BagReader>(module, "BagReader").def(nb::init<std::vector<SlotFields>>()).def("count", &BagReader::Count);
  module.def("fill_bags", &FillWindow, exact("lookups"), nb::arg("spans"), nb::arg("together"), exact("distinct").none(), nb::arg("threads"));
  module.def("deduplicate", &Deduplicate, exact("lookups"), nb::arg("parts"), nb::arg("together"), exact("distinct"));
  module.def("number_keys", &NumberKeys, exact("lookups"), exact("distinct"));
  module.def("assign_rows", &AssignRows, exact("lookups"), nb::arg("together"), nb::arg("key_rows"), nb::arg("shows"),
             nb::arg("edges"), exact("unique_rows").none());
}
