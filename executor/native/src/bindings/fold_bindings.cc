// The Python bindings of the folds over each key's events.
#include <algorithm>

#include "bindings/arrays.h"
#include "features/fold.h"

namespace slotgraph::tables {
namespace {

using Numbers = Array<const double>;
using Integers = Array<const int64_t>;

void Check(bool holds) {
  if (!holds) throw nb::value_error("the events, the queries and the state do not fit each other");
}

KeyRows Checked(const Integers& rows, const int64_t* offsets, size_t size, int64_t least, int64_t table_rows) {
  Check(offsets ? offsets[0] >= 0 && std::is_sorted(offsets, offsets + size + 1) && static_cast<size_t>(offsets[size]) <= rows.size()
                : rows.size() == size);
  bool fits = true;
  for (const int64_t *row = rows.data(), *end = row + rows.size(); row < end; ++row) fits &= (*row >= least) & (*row < table_rows);
  Check(fits);
  return {rows.data(), offsets, size};
}

template <typename Folder>
void Run(Folder& folder, KeyRows events, KeyRows queries, const Integers& visible) {
  const int64_t* counts = visible.data();
  Check(visible.size() == queries.size && std::is_sorted(counts, counts + queries.size));
  Check(!queries.size || (counts[0] >= 0 && static_cast<size_t>(counts[queries.size - 1]) <= events.size));
  const ReleasedFor released(events.size + queries.size);
  Fold(folder, events, queries, counts);
}

// Each example is a query too, unless `visible` is empty.
void FoldSums(Array<double> state, Integers rows, Integers offsets, Numbers values, Numbers weights, Integers visible, double prior,
              Array<float> seen) {
  const size_t size = values.size();
  Check(weights.size() == size && seen.size() == 2 * visible.size() && (!offsets.size() || offsets.size() == size + 1));
  const KeyRows keys = Checked(rows, offsets.size() ? offsets.data() : nullptr, size, 0, state.size() / 2);
  PlainSums folder{state.data(), values.data(), weights.data(), prior, seen.data()};
  Run(folder, keys, visible.size() ? keys : KeyRows{nullptr, nullptr, 0}, visible);
}

// The fields of data/events/fold.py's Events, Queries and Timing.
using EventFields = std::tuple<Integers, Numbers, Numbers, Numbers>;
using QueryFields = std::tuple<Integers, Numbers, Integers, Numbers>;
using TimingFields = std::tuple<double, double, double, double>;

// Completes the folder, runs it, and returns its clock. `columns` are where in `seen` its outputs end.
template <typename Folder>
double RunTimed(Folder folder, Array<double>& state, const EventFields& events, const QueryFields& queries, TimingFields timing,
                Array<float>& seen, std::initializer_list<int64_t> columns) {
  const auto& [event_rows, event_times, weights, values] = events;
  const auto& [query_rows, query_times, visible, query_values] = queries;
  const auto [clock, expiry, delay, unit] = timing;
  Check(weights.size() == event_times.size() && seen.ndim() == 2 && seen.shape(0) == query_times.size());
  Check(std::max(columns) <= static_cast<int64_t>(seen.shape(1)));
  static_cast<Timed&>(folder) = {state.data(), static_cast<int64_t>(state.shape(1)), event_times.data(), weights.data(), query_times.data(),
                                 clock, expiry, delay, unit, seen.data(), seen.shape(1)};
  Run(folder, Checked(event_rows, nullptr, event_times.size(), -1, state.shape(0)),
      Checked(query_rows, nullptr, query_times.size(), -1, state.shape(0)), visible);
  return folder.clock;
}

double FoldDecayed(Array<double> state, EventFields events, QueryFields queries, TimingFields timing, Array<float> seen, Numbers rates,
                   double prior, int64_t means, int64_t shares, int64_t recency) {
  const Numbers& values = std::get<3>(events);
  const int64_t count = rates.size();
  Check(state.ndim() == 2 && state.shape(1) == 1 + 2 * rates.size() && values.size() == std::get<1>(events).size());
  return RunTimed(DecayedSums{{}, values.data(), rates.data(), rates.size(), prior, means, shares, recency}, state, events, queries, timing,
                  seen, {means < 0 ? 0 : means + count, shares < 0 ? 0 : shares + count, recency + 1});
}

double FoldLatest(Array<double> state, EventFields events, QueryFields queries, TimingFields timing, Array<float> seen, int64_t same,
                  int64_t recency) {
  Check(state.ndim() == 2 && state.shape(1) > 0 && same >= 0);
  const Numbers &values = std::get<3>(events), &query_values = std::get<3>(queries);
  const size_t count = state.shape(1) - 1;
  Check(values.size() == count * std::get<1>(events).size() && query_values.size() == count * std::get<1>(queries).size());
  return RunTimed(LatestValues{{}, values.data(), query_values.data(), same, recency}, state, events, queries, timing, seen,
                  {same + static_cast<int64_t>(count), recency + 1});
}

}  // namespace
}  // namespace slotgraph::tables

void BindFolds(nb::module_& module) {
  using namespace slotgraph::tables;
  const auto state = nb::arg("state").noconvert(), seen = nb::arg("seen").noconvert();
  module.def("fold_sums", &FoldSums, state, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), seen);
  module.def("fold_decayed", &FoldDecayed, state, nb::arg(), nb::arg(), nb::arg(), seen, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
  module.def("fold_latest", &FoldLatest, state, nb::arg(), nb::arg(), nb::arg(), seen, nb::arg(), nb::arg());
}
