// Optimizer kernels for dense parameters: one call for all their gradient norms, and one for all their updates. XLA
// would copy each parameter's state and read it twice, in several small steps.
#include <cstring>
#include <vector>

#include "base/simd.h"
#include "kernels/kernels.h"
#include "kernels/parallel.h"
#include "tables/update_rules.h"

namespace slotgraph {
namespace {

constexpr int64_t kSpanFloats = 1 << 15;

// A range of one of several arrays. Spans don't depend on the number of threads, so sums don't either.
struct Span {
  size_t array;
  int64_t begin, end;
};

void AddSpans(std::vector<Span>& spans, size_t array, int64_t size) {
  for (int64_t begin = 0; begin < size; begin += kSpanFloats) {
    spans.push_back({array, begin, std::min(begin + kSpanFloats, size)});
  }
}

template <typename Body>
void ForSpans(ffi::ThreadPool& pool, const std::vector<Span>& spans, const Body& body) {
  int64_t floats = 0;
  for (const Span& span : spans) floats += span.end - span.begin;
  ParallelRanges(pool, spans.size(), floats, [&](Range own) {
    for (int64_t at = own.begin; at < own.end; ++at) body(at, spans[at]);
  });
}

ffi::Error SumsOfSquares(ffi::ThreadPool pool, ffi::RemainingArgs arrays, ffi::Result<Floats> sums) {
  std::vector<const float*> values;
  std::vector<Span> spans;
  for (size_t at = 0; at < arrays.size(); ++at) {
    const Floats array = arrays.get<Floats>(at).value();
    values.push_back(array.typed_data());
    AddSpans(spans, at, array.element_count());
  }
  std::vector<float> partial(spans.size());
  ForSpans(pool, spans, [&](int64_t at, Span span) {
    Vectorised([&](auto widest) {
      partial[at] = SumOfSquares(widest, values[span.array] + span.begin, span.end - span.begin);
    });
  });
  std::fill_n(sums->typed_data(), arrays.size(), 0.0f);
  for (size_t at = 0; at < spans.size(); ++at) sums->typed_data()[spans[at].array] += partial[at];
  return ffi::Error::Success();
}

struct Parameter {
  const float* gradient;
  float *weight, *slots[2], *average;
  float pull;  // 1 - momentum: how far the average moves towards the weight
  Scalars scalars;
};

// Updates all dense parameters in place. `arrays` holds every gradient, then each parameter's weight, slots and
// average, which the results alias.
ffi::Error UpdateDense(ffi::ThreadPool pool, ffi::Buffer<ffi::PRED> all_finite, Floats scalars, ffi::RemainingArgs arrays,
                       ffi::RemainingRets results, Numbers rules, Reals momenta) {
  if (!*all_finite.typed_data()) return ffi::Error::Success();
  std::vector<Parameter> parameters(rules.size());
  std::vector<Span> spans;
  size_t result = 0;
  for (size_t at = 0; at < rules.size(); ++at) {
    Parameter& parameter = parameters[at];
    const Floats gradient = arrays.get<Floats>(at).value();
    parameter.gradient = gradient.typed_data();
    parameter.weight = results.get<Floats>(result++).value()->typed_data();
    WithRule(rules[at], [&](auto rule) {
      for (int slot = 0; slot < rule.kSlots; ++slot) parameter.slots[slot] = results.get<Floats>(result++).value()->typed_data();
    });
    parameter.average = momenta[at] ? results.get<Floats>(result++).value()->typed_data() : nullptr;
    parameter.pull = 1 - momenta[at];
    std::memcpy(&parameter.scalars, scalars.typed_data() + at * sizeof(Scalars) / sizeof(float), sizeof(Scalars));
    AddSpans(spans, at, gradient.element_count());
  }
  ForSpans(pool, spans, [&](int64_t, Span span) {
    WithRule(rules[span.array], [&](auto rule) {
      if constexpr (decltype(rule)::kSlots >= 0) {
        Vectorised([&](auto widest) {
          const Parameter each = parameters[span.array];
          if (each.average) {
            ForVectors(widest, span.begin, span.end, [&](auto lanes, int64_t at) {
              lanes.At(each.average + at) += each.pull * (lanes.At(each.weight + at) - lanes.At(each.average + at));
            });
          }
          UpdateElements<decltype(rule)>(widest, each.scalars, span.begin, span.end, each.gradient, each.weight, each.slots);
        });
      }
    });
  });
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphSumsOfSquares, SumsOfSquares,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphUpdateDense, UpdateDense,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::Buffer<ffi::PRED>>().Arg<Floats>()
                                  .RemainingArgs().RemainingRets().Attr<Numbers>("rules").Attr<Reals>("momenta"));

}  // namespace slotgraph
