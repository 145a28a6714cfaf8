// Routes a sharded group's keys to their owners, and their rows back. Reference: executor/tables/shards.py.
#include <algorithm>
#include <utility>

#include "base/mix.h"
#include "bindings/arrays.h"

namespace slotgraph::tables {
namespace {

void SortByOwner(KeyFields given, Array<const int64_t> edges, Array<const int32_t> whole_on, bool is_growing,
                 KeyFields sorted, Array<int64_t> sizes, Array<int32_t> owners, Array<int32_t> ranks) {
  const ReleasedFor released(owners.size());
  const Keys keys = KeysOf(given), out = KeysOf(sorted);
  const size_t devices = sizes.shape(0), askers = sizes.shape(1);
  const bool is_power_of_two = !(devices & (devices - 1));  // a division takes as long as all the rest
  int32_t *const owner_of = owners.data(), *const rank_of = ranks.data();
  const int32_t* const whole_owners = whole_on.data();
  std::vector<int32_t> counts(devices);
  for (size_t asker = 0; asker < askers; ++asker) {
    for (int64_t at = edges.data()[asker], end = edges.data()[asker + 1]; at < end; ++at) {
      const uint64_t dealt = is_growing ? Mix(keys.ids[at]) : keys.ids[at] + keys.slices[at];
      const int32_t whole = whole_owners[keys.slices[at]];
      owner_of[at] = whole >= 0 ? whole : is_power_of_two ? dealt & (devices - 1) : dealt % devices;
    }
    for (int64_t at = edges.data()[asker], end = edges.data()[asker + 1]; at < end; ++at) rank_of[at] = counts[owner_of[at]]++;
    for (size_t owner = 0; owner < devices; ++owner) sizes.data()[owner * askers + asker] = std::exchange(counts[owner], 0);
  }
  std::vector<int64_t> firsts(sizes.size());
  for (size_t pair = 1; pair < firsts.size(); ++pair) firsts[pair] = firsts[pair - 1] + sizes.data()[pair - 1];
  for (size_t asker = 0; asker < askers; ++asker) {
    for (int64_t at = edges.data()[asker], end = edges.data()[asker + 1]; at < end; ++at) {
      const int64_t to = firsts[owner_of[at] * askers + asker] + rank_of[at];
      out.slices[to] = keys.slices[at], out.ids[to] = keys.ids[at];
      out.shows[to] = keys.shows[at], out.clicks[to] = keys.clicks[at];
    }
  }
}

void FillSingleBags(Array<const int32_t> places, Array<const int32_t> values, Array<int32_t> rows, Array<int32_t> offsets) {
  const ReleasedFor released(places.size());
  const size_t count = places.size();
  int32_t kept = offsets.data()[0] = 0;
  for (size_t at = 0; at < count; ++at) {
    const int32_t place = places.data()[at], value = place < 0 ? -1 : values.data()[place];
    rows.data()[kept] = value;
    offsets.data()[at + 1] = kept += value >= 0;
  }
  std::fill(rows.data() + kept, rows.data() + count, 0);
}

}  // namespace
}  // namespace slotgraph::tables

void BindShards(nb::module_& module) {
  using namespace slotgraph::tables;
  const auto exact = [](const char* name) { return nb::arg(name).noconvert(); };
  module.def("sort_by_owner", &SortByOwner, nb::arg("keys"), nb::arg("edges"), nb::arg("whole_on"), nb::arg("is_growing"),
             exact("sorted"), exact("sizes"), exact("owners"), exact("ranks"));
  module.def("fill_single_bags", &FillSingleBags, nb::arg("places"), nb::arg("values"), exact("rows"), exact("offsets"));
}
