// Attention and softmax kernels whose scores stay in the cache. executor/kernels/attending.py says what they compute.
#include <algorithm>
#include <cmath>
#include <vector>

#include "base/elementary.h"
#include "base/simd.h"
#include "kernels/kernels.h"
#include "kernels/parallel.h"
#include "kernels/products.h"

namespace slotgraph {
namespace {

constexpr float kHidden = -1e30f;
constexpr int64_t kTileQueries = 192;  // enough to make up for packing a block of keys

// An online softmax, which takes its scores a block at a time.
struct RunningSoftmax {
  float largest = kHidden, total = 0;

  // Turns the scores into weights. Returns the factor by which the earlier blocks' weights have shrunk.
  template <typename Wide>
  float Add(Wide wide, float* scores, int64_t count, const int32_t* ids, int32_t own) {
    using Vector = typename Wide::Vector;
    const int64_t whole = count - count % Wide::kCount;
    for (int64_t at = 0; at < count; ++at) scores[at] = ids[at] == own ? kHidden : scores[at];
    Vector highs = Vector{} + largest, sums = {};
    for (int64_t at = 0; at < whole; at += Wide::kCount) highs = wide.At(scores + at) > highs ? wide.At(scores + at) : highs;
    float high = largest;
    for (int lane = 0; lane < Wide::kCount; ++lane) high = std::max(high, highs[lane]);
    for (int64_t at = whole; at < count; ++at) high = std::max(high, scores[at]);
    const float shift = high == kHidden ? 0 : high;
    for (int64_t at = 0; at < whole; at += Wide::kCount) {
      Vector weights = wide.At(scores + at) - shift;
      Exponentiate(weights);
      sums += wide.At(scores + at) = weights;
    }
    float sum = SumOfLanes(sums);
    for (int64_t at = whole; at < count; ++at) sum += scores[at] = std::exp(scores[at] - shift);
    const float shrunk = high == largest ? 1 : std::exp(largest - high);
    largest = high, total = total * shrunk + sum;
    return shrunk;
  }
};

ffi::Error Attend(ffi::ThreadPool pool, Floats queries, Ints ids, Ints count, Floats keys, Ints key_ids, Ints key_count,
                  Floats biases, Floats values, ffi::Result<Floats> totals, ffi::Result<Floats> means) {
  const int64_t rows = *count.typed_data(), columns = *key_count.typed_data(), width = queries.dimensions()[1];
  std::fill_n(totals->typed_data(), totals->element_count(), 0.0f);
  std::fill_n(means->typed_data(), means->element_count(), 0.0f);
  const int64_t threads = std::max<int64_t>(pool.num_threads(), 1), tiles = PartsOf(PartsOf(rows, kTileQueries), threads) * threads;
  ParallelFor(pool, tiles, [&](int64_t number) {
    const Range tile = EvenPart(rows, kTileRows, number, tiles);
    if (tile.size() <= 0) return;
    static thread_local std::vector<float> room;
    room.resize(std::max<size_t>(room.size(), tile.size() * (kBlockColumns + width)));
    float *scores = room.data(), *added = scores + tile.size() * kBlockColumns, *sums = means->typed_data() + tile.begin * width;
    std::vector<RunningSoftmax> softmaxes(tile.size());
    std::vector<float> shrunk(tile.size());
    Vectorised([&](auto wide) {
      for (int64_t first = 0; first < columns; first += kBlockColumns) {
        const int64_t size = std::min(kBlockColumns, columns - first);
        MultiplyAlone({{queries.typed_data() + tile.begin * width, width, 1}, {keys.typed_data() + first * width, 1, width},
                        biases.typed_data() + first, false, scores, tile.size(), width, size});
        for (int64_t row = 0; row < tile.size(); ++row) {
          shrunk[row] = softmaxes[row].Add(wide, scores + row * size, size, key_ids.typed_data() + first, ids.typed_data()[tile.begin + row]);
        }
        MultiplyAlone({{scores, size, 1}, {values.typed_data() + first * width, width, 1}, nullptr, false, added, tile.size(), size, width});
        for (int64_t row = 0; row < tile.size(); ++row) {
          for (int64_t at = row * width; at < (row + 1) * width; ++at) sums[at] = sums[at] * shrunk[row] + added[at];
        }
      }
    });
    for (int64_t row = 0; row < tile.size(); ++row) {
      const float total = std::max(softmaxes[row].total, 1.0f);
      totals->typed_data()[tile.begin + row] = softmaxes[row].largest + std::log(total);
      for (int64_t at = row * width; at < (row + 1) * width; ++at) sums[at] /= total;
    }
  });
  return ffi::Error::Success();
}

template <typename Wide>
float Dot(Wide wide, const float* x, const float* y, int64_t width) {
  typename Wide::Vector sums = {};
  int64_t at = 0;
  for (; at + Wide::kCount <= width; at += Wide::kCount) sums += wide.At(x + at) * wide.At(y + at);
  float sum = SumOfLanes(sums);
  for (; at < width; ++at) sum += x[at] * y[at];
  return sum;
}

template <typename Wide>
void AddScaled(Wide wide, float* to, float scale, const float* x, int64_t width) {
  ForVectors(wide, 0, width, [&](auto lanes, int64_t at) { lanes.At(to + at) += scale * lanes.At(x + at); });
}

// Computes causal attention weights. For each item and head, it calls body(lanes, its place, the place of the first
// item that it sees, how many it sees, their weights). One thread takes all of an example. Places count floats, and
// those of one head are a row's length apart.
template <typename Body>
void ForAttention(ffi::ThreadPool& pool, Floats query, Floats key, Ints offsets, int64_t window, const Body& body) {
  const int64_t heads = query.dimensions()[1], width = query.dimensions()[2], stride = heads * width;
  ParallelRanges(pool, offsets.element_count() - 1, 4 * query.element_count(), [&](Range examples) {
    std::vector<float> weights(2 * std::min<int64_t>(window, query.dimensions()[0]));
    Vectorised([&](auto wide) {
      for (int64_t example = examples.begin; example < examples.end; ++example) {
        const int64_t start = offsets.typed_data()[example], stop = offsets.typed_data()[example + 1];
        for (int64_t head = start * heads; head < stop * heads; ++head) {
          const int64_t seen = std::min(head / heads - start + 1, window), own = head * width, first = own - (seen - 1) * stride;
          for (int64_t at = 0; at < seen; ++at) weights[at] = Dot(wide, query.typed_data() + own, key.typed_data() + first + at * stride, width);
          float largest = *std::max_element(weights.begin(), weights.begin() + seen), total = 0;
          for (int64_t at = 0; at < seen; ++at) total += weights[at] = std::exp(weights[at] - largest);
          for (int64_t at = 0; at < seen; ++at) weights[at] /= total;
          body(wide, own, first, seen, weights.data());
        }
      }
    });
  });
}

float* Zeroed(ffi::Result<Floats>& result) {
  std::fill_n(result->typed_data(), result->element_count(), 0.0f);
  return result->typed_data();
}

ffi::Error Attention(ffi::ThreadPool pool, Floats query, Floats key, Floats value, Ints offsets, ffi::Result<Floats> result,
                     int64_t window) {
  const int64_t width = query.dimensions()[2], stride = query.dimensions()[1] * width;
  float* attended = Zeroed(result);
  ForAttention(pool, query, key, offsets, window, [&](auto wide, int64_t own, int64_t first, int64_t seen, float* weights) {
    for (int64_t at = 0; at < seen; ++at) AddScaled(wide, attended + own, weights[at], value.typed_data() + first + at * stride, width);
  });
  return ffi::Error::Success();
}

ffi::Error AttentionGradient(ffi::ThreadPool pool, Floats query, Floats key, Floats value, Ints offsets, Floats cotangent,
                             ffi::Result<Floats> of_query, ffi::Result<Floats> of_key, ffi::Result<Floats> of_value, int64_t window) {
  const int64_t width = query.dimensions()[2], stride = query.dimensions()[1] * width;
  float *queries = Zeroed(of_query), *keys = Zeroed(of_key), *values = Zeroed(of_value);
  ForAttention(pool, query, key, offsets, window, [&](auto wide, int64_t own, int64_t first, int64_t seen, float* weights) {
    const float* given = cotangent.typed_data() + own;
    float *slopes = weights + seen, mean = 0;
    for (int64_t at = 0; at < seen; ++at) mean += weights[at] * (slopes[at] = Dot(wide, given, value.typed_data() + first + at * stride, width));
    for (int64_t at = 0, other = first; at < seen; ++at, other += stride) {
      const float of_score = weights[at] * (slopes[at] - mean);
      AddScaled(wide, queries + own, of_score, key.typed_data() + other, width);
      AddScaled(wide, keys + other, of_score, query.typed_data() + own, width);
      AddScaled(wide, values + other, weights[at], given, width);
    }
  });
  return ffi::Error::Success();
}

}  // namespace

using ffi::Ffi;

XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphAttend, Attend,
                              Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Ints>().Arg<Ints>().Arg<Floats>().Arg<Ints>()
                                  .Arg<Ints>().Arg<Floats>().Arg<Floats>().Ret<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphAttention, Attention,
                              Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ints>()
                                  .Ret<Floats>().Attr<int64_t>("window"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphAttentionGradient, AttentionGradient,
                              Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ints>()
                                  .Arg<Floats>().Ret<Floats>().Ret<Floats>().Ret<Floats>().Attr<int64_t>("window"));

}  // namespace slotgraph
