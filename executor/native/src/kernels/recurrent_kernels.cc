// GRU and LSTM layers that skip their padding. graph/ops/recurrent.py says what they compute.
#include <algorithm>
#include <numeric>
#include <vector>

#include "base/elementary.h"
#include "base/simd.h"
#include "kernels/kernels.h"
#include "kernels/parallel.h"
#include "kernels/products.h"

namespace slotgraph {
namespace {

constexpr int64_t kTaskExamples = 32, kMostTasks = 16;  // fixed, so that sums don't depend on the number of threads
// What a step keeps for its gradient, each as wide as the state: its gates, two more values, and the state before it.
enum Kept { kRecalled = 3, kMemory = 4, kSquashed = 5, kState = 6, kKeptCount = 7 };

// One task's examples, with their steps packed as rows: all the first steps, then all the second, and so on. The
// longest examples come first, so those that continue are always a step's first rows.
class Sequences {
 public:
  Sequences(const int32_t* lengths, Range examples, int64_t steps, bool reverse) : examples(examples.size()) {
    const auto length = [&](int64_t example) { return std::clamp<int64_t>(lengths[example], 0, steps); };
    std::iota(this->examples.begin(), this->examples.end(), examples.begin);
    std::stable_sort(this->examples.begin(), this->examples.end(), [&](auto a, auto b) { return length(a) > length(b); });
    for (int64_t step = 0; !this->examples.empty() && step < length(this->examples[0]); ++step) {
      const int64_t first = places.size();
      for (int64_t example : this->examples) {
        if (step < length(example)) places.push_back(example * steps + (reverse ? length(example) - 1 - step : step));
      }
      rows_of_steps.push_back({first, size()});
    }
  }

  int64_t size() const { return places.size(); }

  void Pack(const float* padded, int64_t width, float* packed) const {
    for (int64_t row = 0; row < size(); ++row) std::copy_n(padded + places[row] * width, width, packed + row * width);
  }

  std::vector<int64_t> examples, places;  // a row's place among the padded steps
  std::vector<Range> rows_of_steps;
};

// Returns scratch memory that the thread keeps from one task to the next.
template <int kUse>
float* Room(int64_t size, bool zeroed = false) {
  static thread_local std::vector<float> room;
  room.resize(std::max<size_t>(room.size(), size));
  if (zeroed) std::fill_n(room.data(), size, 0.0f);
  return room.data();
}

// Selects one vector of units from any part of a row, such as a gate. Each part is `width` wide.
template <typename Some>
struct Units {
  int64_t width, first;
  typename Some::Vector& operator()(float* row, int part = 0) const { return Some::At(row + part * width + first); }
  const typename Some::Vector& operator()(const float* row, int part = 0) const { return Some::At(row + part * width + first); }
};

// Calls body(units) for each vector of units. The width must be a multiple of 4.
template <typename Wide, typename Body>
void ForUnits(Wide wide, int64_t width, Body body) {
  ForVectors(wide, 0, width, [&](auto lanes, int64_t at) {
    if constexpr (decltype(lanes)::kCount > 1) body(Units<decltype(lanes)>{width, at});
  });
}

struct Sizes {
  Sizes(const Floats& x, const Floats& recurrence)
      : examples(x.dimensions()[0]), steps(x.dimensions()[1]), inputs(x.dimensions()[2]), units(recurrence.dimensions()[0]),
        gates(recurrence.dimensions()[1]), tasks(std::min(PartsOf(examples, kTaskExamples), kMostTasks)) {}
  bool is_lstm() const { return gates == 4 * units; }
  const int64_t examples, steps, inputs, units, gates, tasks;
};

ffi::Error Recur(ffi::ThreadPool pool, Floats x, Ints lengths, Floats weight, Floats recurrence, Floats bias,
                 ffi::Result<Floats> outputs, ffi::Result<Floats> last, ffi::Result<Floats> all_kept, bool reverse) {
  float *const all_outputs = ToFill(*outputs), *const kept_values = ToFill(*all_kept);
  const Sizes n(x, recurrence);
  ParallelFor(pool, n.tasks, [&](int64_t task) {
    const Range own = EvenPart(n.examples, 1, task, n.tasks);
    const Sequences sequences(lengths.typed_data(), own, n.steps, reverse);
    float *packed = Room<0>(sequences.size() * n.inputs), *all_given = Room<1>(sequences.size() * n.gates);
    float *all_recalled = Room<2>(own.size() * n.gates), *states = Room<3>(own.size() * 2 * n.units, true);
    std::fill_n(all_outputs + own.begin * n.steps * n.units, own.size() * n.steps * n.units, 0.0f);
    sequences.Pack(x.typed_data(), n.inputs, packed);
    Vectorised([&](auto wide) {
      MultiplyAlone({{packed, n.inputs, 1}, {weight.typed_data(), n.gates, 1}, bias.typed_data(), false, all_given, sequences.size(), n.inputs, n.gates});
      for (const Range rows : sequences.rows_of_steps) {
        MultiplyAlone({{states, 2 * n.units, 1}, {recurrence.typed_data(), n.gates, 1}, nullptr, false, all_recalled, rows.size(), n.units, n.gates});
        for (int64_t row = rows.begin, rank = 0; row < rows.end; ++row, ++rank) {
          const float *given = all_given + row * n.gates, *recalled = all_recalled + rank * n.gates;
          float *kept = kept_values + (own.begin * n.steps + row) * kKeptCount * n.units, *state = states + rank * 2 * n.units;
          ForUnits(wide, n.units, [&](auto at) {
            for (int gate = 0; gate < 2 + n.is_lstm(); ++gate) {
              auto opening = at(given, gate) + at(recalled, gate);
              TakeSigmoid(opening);
              at(kept, gate) = opening;
            }
            at(kept, kState) = at(state);
            auto candidate = n.is_lstm() ? at(given, 3) + at(recalled, 3) : at(given, 2) + at(kept, 1) * at(recalled, 2);
            TakeTanh(candidate);
            at(kept, 2 + n.is_lstm()) = candidate;
            if (n.is_lstm()) {
              auto memory = at(kept, 2) * at(state, 1) + at(kept, 0) * candidate;
              at(kept, kMemory) = at(state, 1), at(state, 1) = memory;
              TakeTanh(memory);
              at(kept, kSquashed) = memory, at(state) = at(kept, 1) * memory;
            } else {
              at(kept, kRecalled) = at(recalled, 2);
              at(state) = at(kept, 0) * at(state) + (1 - at(kept, 0)) * candidate;
            }
            at(all_outputs + sequences.places[row] * n.units) = at(state);
          });
        }
      }
    });
    for (int64_t rank = 0; rank < own.size(); ++rank) {
      std::copy_n(states + rank * 2 * n.units, n.units, last->typed_data() + sequences.examples[rank] * n.units);
    }
  });
  return ffi::Error::Success();
}

ffi::Error RecurGradient(ffi::ThreadPool pool, Floats x, Ints lengths, Floats weight, Floats recurrence, Floats all_kept,
                         Floats of_outputs, Floats of_last, ffi::Result<Floats> of_x, ffi::Result<Floats> of_weight,
                         ffi::Result<Floats> of_recurrence, ffi::Result<Floats> of_bias, bool reverse) {
  const Sizes n(x, recurrence);
  std::vector<float> recurrence_transposed(n.gates * n.units);
  Transpose(recurrence.typed_data(), n.gates, n.units, n.gates, recurrence_transposed.data(), n.units);
  const int64_t sizes[] = {n.inputs * n.gates, n.units * n.gates, n.gates}, all = sizes[0] + sizes[1] + sizes[2];
  float* const of_tasks = Room<5>(n.tasks * all);
  ParallelFor(pool, n.tasks, [&](int64_t task) {
    const Range own = EvenPart(n.examples, 1, task, n.tasks);
    const Sequences sequences(lengths.typed_data(), own, n.steps, reverse);
    const int64_t count = sequences.size();
    const float* own_kept = all_kept.typed_data() + own.begin * n.steps * kKeptCount * n.units;
    float *packed = Room<0>(count * n.inputs), *all_of_given = Room<1>(count * n.gates), *all_of_recalled = Room<2>(count * n.gates);
    float *of_states = Room<3>(own.size() * 2 * n.units, true), *passed = Room<4>(own.size() * n.units), *sums = of_tasks + task * all;
    std::fill_n(sums, all, 0.0f);
    for (int64_t rank = 0; rank < own.size(); ++rank) {
      std::copy_n(of_last.typed_data() + sequences.examples[rank] * n.units, n.units, of_states + rank * 2 * n.units);
    }
    sequences.Pack(x.typed_data(), n.inputs, packed);
    Vectorised([&](auto wide) {
      for (auto rows = sequences.rows_of_steps.rbegin(); rows != sequences.rows_of_steps.rend(); ++rows) {
        for (int64_t row = rows->begin, rank = 0; row < rows->end; ++row, ++rank) {
          const float* kept = own_kept + row * kKeptCount * n.units;
          float *given = all_of_given + row * n.gates, *recalled = all_of_recalled + row * n.gates, *state = of_states + rank * 2 * n.units;
          ForUnits(wide, n.units, [&](auto at) {
            const auto whole = at(state) + at(of_outputs.typed_data() + sequences.places[row] * n.units);
            if (n.is_lstm()) {
              const auto memory = at(state, 1) + whole * at(kept, 1) * (1 - at(kept, kSquashed) * at(kept, kSquashed));
              at(given, 0) = memory * at(kept, 3), at(given, 1) = whole * at(kept, kSquashed), at(given, 2) = memory * at(kept, kMemory);
              at(recalled, 3) = at(given, 3) = memory * at(kept, 0) * (1 - at(kept, 3) * at(kept, 3));
              at(state, 1) = memory * at(kept, 2), at(state) = decltype(whole){};
            } else {
              at(given, 2) = whole * (1 - at(kept, 0)) * (1 - at(kept, 2) * at(kept, 2));
              at(given, 0) = whole * (at(kept, kState) - at(kept, 2)), at(given, 1) = at(given, 2) * at(kept, kRecalled);
              at(recalled, 2) = at(given, 2) * at(kept, 1), at(state) = whole * at(kept, 0);
            }
            for (int gate = 0; gate < 2 + n.is_lstm(); ++gate) at(recalled, gate) = at(given, gate) *= at(kept, gate) * (1 - at(kept, gate));
            for (int gate = 0; gate < 3 + n.is_lstm(); ++gate) at(sums + sizes[0] + sizes[1], gate) += at(given, gate);
          });
        }
        MultiplyAlone({{all_of_recalled + rows->begin * n.gates, n.gates, 1}, {recurrence_transposed.data(), n.units, 1}, nullptr, false,
                             passed, rows->size(), n.gates, n.units});
        for (int64_t rank = 0; rank < rows->size(); ++rank) {
          ForUnits(wide, n.units, [&](auto at) { at(of_states + rank * 2 * n.units) += at(passed + rank * n.units); });
        }
      }
      MultiplyAlone({{packed, 1, n.inputs}, {all_of_given, n.gates, 1}, nullptr, false, sums, n.inputs, count, n.gates});
      MultiplyAlone({{own_kept + kState * n.units, 1, kKeptCount * n.units}, {all_of_recalled, n.gates, 1}, nullptr, false,
                           sums + sizes[0], n.units, count, n.gates});
      MultiplyAlone({{all_of_given, n.gates, 1}, {weight.typed_data(), 1, n.gates}, nullptr, false, packed, count, n.gates, n.inputs});
    });
    std::fill_n(of_x->typed_data() + own.begin * n.steps * n.inputs, own.size() * n.steps * n.inputs, 0.0f);
    for (int64_t row = 0; row < count; ++row) std::copy_n(packed + row * n.inputs, n.inputs, of_x->typed_data() + sequences.places[row] * n.inputs);
  });
  for (int64_t task = 1; task < n.tasks; ++task) {
    for (int64_t at = 0; at < all; ++at) of_tasks[at] += of_tasks[task * all + at];
  }
  std::copy_n(of_tasks, sizes[0], of_weight->typed_data());
  std::copy_n(of_tasks + sizes[0], sizes[1], of_recurrence->typed_data());
  std::copy_n(of_tasks + sizes[0] + sizes[1], sizes[2], of_bias->typed_data());
  return ffi::Error::Success();
}

}  // namespace

using ffi::Ffi;

XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphRecur, Recur,
                              Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Ints>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                                  .Ret<Floats>().Ret<Floats>().Ret<Floats>().Attr<bool>("reverse"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphRecurGradient, RecurGradient,
                              Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Ints>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                                  .Arg<Floats>().Arg<Floats>().Ret<Floats>().Ret<Floats>().Ret<Floats>().Ret<Floats>()
                                  .Attr<bool>("reverse"));

}  // namespace slotgraph
