// Converts rows between a bfloat16 table and a step's float32 copy. graph/layout/halving.py has the layout.
#include <algorithm>
#include <vector>

#include "base/prefetch.h"
#include "base/simd.h"
#include "kernels/kernels.h"
#include "kernels/parallel.h"

namespace slotgraph {
namespace {

constexpr uint32_t kHigh = 0xFFFF0000;

uint32_t* Bits(const Floats& buffer) { return static_cast<uint32_t*>(buffer.untyped_data()); }

// Calls body(place, the table's row, room for its halves) for the first `count` of `rows`.
template <typename Body>
void ForRows(ffi::ThreadPool& pool, const Floats& table, const Ints& rows, int64_t count, Body body) {
  const int64_t words = table.dimensions()[1], last = table.dimensions()[0] - 1;
  const RowPrefetcher ask_for(words);
  const int64_t distance = ask_for.distance();
  const auto start = [&](int64_t at) { return std::clamp<int64_t>(rows.typed_data()[at], 0, last) * words; };
  ParallelRanges(pool, count, count * (3 * words + 16), [&](Range own) {
    std::vector<uint32_t> halves(2 * words);
    Vectorised([&](auto) {
      for (int64_t at = own.begin; at < own.end; ++at) {
        ask_for(table.typed_data() + start(std::min(at + distance, own.end - 1)));
        body(at, Bits(table) + start(at), halves.data());
      }
    });
  });
}

// Copies rows to float32. Those from `count` on are left unspecified, except that the first is always copied.
ffi::Error Widen(ffi::ThreadPool pool, Floats table, Ints rows, Ints count, ffi::Result<Floats> result, Numbers exact) {
  const int64_t words = table.dimensions()[1], width = result->dimensions()[1];
  uint32_t* const copy = Bits(*result);
  ForRows(pool, table, rows, std::max(*count.typed_data(), 1), [=](int64_t place, const uint32_t* __restrict row, uint32_t*) {
    uint32_t* __restrict to = copy + place * width;
    for (int64_t at = 0; at < words; ++at) to[at] = row[at] & kHigh;
    for (int64_t at = 0; at < width - words; ++at) to[words + at] = row[at] << 16;
    for (size_t at = 0; at < exact.size(); ++at) to[exact[at]] |= row[width + at - words] & ~kHigh;
  });
  return ffi::Error::Success();
}

// Writes float32 rows back into the table, with stochastic rounding.
ffi::Error Narrow(ffi::ThreadPool pool, Floats, Ints rows, Ints count, Floats values, ffi::Buffer<ffi::U32> step,
                  ffi::Result<Floats> table, Numbers exact) {
  const int64_t words = table->dimensions()[1], width = values.dimensions()[1];
  const uint32_t key = *step.typed_data() * 0x9E3779B1;
  ForRows(pool, *table, rows, *count.typed_data(), [=](int64_t place, uint32_t* __restrict row, uint32_t* __restrict halves) {
    const uint32_t* __restrict bits = Bits(values) + place * width;
    for (int64_t at = 0; at < width; ++at) {
      const uint32_t mixed = (bits[at] ^ key) * 0x85EBCA6B;
      halves[at] = bits[at] + ((mixed ^ mixed >> 13) * 0xC2B2AE35 >> 16);
    }
    for (size_t at = 0; at < exact.size(); ++at) halves[exact[at]] = bits[exact[at]], halves[width + at] = bits[exact[at]] << 16;
    for (int64_t at = 0; at < words; ++at) row[at] = (halves[at] & kHigh) | halves[words + at] >> 16;
  });
  return ffi::Error::Success();
}

}  // namespace

using ffi::Ffi;

XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphWiden, Widen,
                              Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Ints>().Arg<Ints>().Ret<Floats>()
                                  .Attr<Numbers>("exact"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphNarrow, Narrow,
                              Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Ints>().Arg<Ints>().Arg<Floats>()
                                  .Arg<ffi::Buffer<ffi::U32>>().Ret<Floats>().Attr<Numbers>("exact"));

}  // namespace slotgraph
