// The nodes that read tables, and hash the ids of crosses.
#include <list>

#include "scoring/program/nodes.h"

namespace slotgraph {
namespace {

// Gathers a lookup's reads. Those whose ids all the examples share are gathered once.
class Lookup {
 public:
  explicit Lookup(const Call& call) : call_(call) {
    own_.reserve(call.node.reads.size());
    for (const Read& read : call.node.reads) {
      const auto is_shared = [&](int64_t input) { return input < 0 || call.scope.Shared(call.Input(input)); };
      Add(read, call.scope.shares && is_shared(read.ids) && is_shared(read.weights) && (read.offsets < 0 || read.pooling != Pooling::kNone));
    }
  }

  // The attributes are the number of vectors in a row, and their width.
  Tensor Run() const {
    const Tensor result(Type::kFloat, {own_.empty() ? call_.scope.examples : rows_, call_.Attribute(0), call_.Attribute(1)});
    const int64_t stride = result.strides[0];
    int64_t filled = 0;
    for (const Read& read : call_.node.reads) {
      Expect(read.column == filled && read.table->width == result.shape[2], "a lookup does not fit its tables");
      filled += WidthOf(read);
    }
    Expect(filled == stride, "a lookup does not fit its tables");
    Gather(own_, result.rows(), result.floats(), stride);
    if (shared_.empty() || !result.rows()) return result;
    Gather(shared_, 1, result.floats(), stride);
    for (size_t at = 0, next; at < shared_.size(); at = next) {
      int64_t start = shared_[at].read->column, stop = start;
      for (next = at; next < shared_.size() && shared_[next].read->column == stop; ++next) stop += WidthOf(*shared_[next].read);
      for (int64_t row = 1; row < result.rows(); ++row) std::copy(result.floats() + start, result.floats() + stop, result.floats() + row * stride + start);
    }
    return result;
  }

 private:
  static int64_t WidthOf(const Read& read) { return read.table->width * (read.pooling == Pooling::kNone ? read.per_row : 1); }

  const Tensor& Contiguous(int64_t input, bool is_shared) {
    const Tensor* x = is_shared ? call_.scope.Shared(call_.Input(input)) : &call_[input];
    Expect(x, "a slot's lengths are not shared");
    return x->is_contiguous() ? *x : copies_.emplace_back(x->Copied());
  }

  void Add(const Read& read, bool is_shared) {
    const Tensor& ids = Contiguous(read.ids, is_shared);
    const int64_t count = ids.size();
    int64_t rows = ids.rows();
    Expect(count == rows * read.per_row, "ids have the wrong shape");
    SlotRead slot{&read, reinterpret_cast<const uint64_t*>(ids.integers()), nullptr, nullptr};
    if (read.weights >= 0) {
      const Tensor& weights = Contiguous(read.weights, is_shared);
      Expect(weights.size() == count, "ids and their weights differ"), slot.weights = weights.floats();
    }
    if (read.offsets >= 0 && read.pooling != Pooling::kNone) {
      const Tensor& offsets = Contiguous(read.offsets, is_shared);
      const int64_t *first = slot.offsets = offsets.integers(), *end = first + offsets.size();
      Expect(first < end && !*first && end[-1] == rows && std::is_sorted(first, end), "offsets do not rise to their items");
      rows = offsets.size() - 1;
    }
    const uint64_t last = read.table->last_id, *bad = std::find_if(slot.ids, slot.ids + count, [=](uint64_t id) { return id > last; });
    if (bad != slot.ids + count) {
      const std::string id = ids.type == Type::kSigned ? std::to_string(static_cast<int64_t>(*bad)) : std::to_string(*bad);
      throw Failure(Failure::kBadRows, "id " + id + call_.Text(&read - call_.node.reads.data()),
                    call_.ExampleOf((bad - slot.ids) / read.per_row, read.offsets));
    }
    Expect(is_shared ? rows == 1 : own_.empty() || rows == rows_, "slots differ in their rows");
    if (!is_shared) rows_ = rows;
    (is_shared ? shared_ : own_).push_back(slot);
  }

  const Call& call_;
  std::vector<SlotRead> own_, shared_;
  std::list<Tensor> copies_;
  int64_t rows_ = 0;
};

// Hashes a combination of ids, as `crossed` in graph/ops/lookups.py does. The attributes are its multiplier and mask.
Tensor Cross(const Call& call) {
  const Tensor result(Type::kSigned, {call[0].rows(), 1});
  std::fill_n(result.integers(), result.rows(), 0);
  const uint64_t multiplier = call.Attribute(0), mask = call.Attribute(1);
  for (size_t at = 0; at < call.node.inputs.size(); ++at) {
    const Tensor& ids = call[at];
    Expect(ids.shape == result.shape, "crossed ids differ in their shapes");
    int64_t* out = result.integers();
    for (int64_t row = 0; row < result.shape[0]; ++row) out[row] = (out[row] * multiplier + ids.integers()[row * ids.strides[0]]) & mask;
  }
  return result;
}

}  // namespace

void AddLookups(Functions& functions) {
  functions.insert({{"Lookup", [](const Call& call) { return Lookup(call).Run(); }}, {"Cross", Cross}});
}

}  // namespace slotgraph
