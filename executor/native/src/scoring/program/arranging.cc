// The nodes that rearrange values. Most of them give a view.
#include <cstring>
#include <numeric>

#include "scoring/program/nodes.h"

namespace slotgraph {
namespace {

Axes AxesOf(const Tensor& listed) {
  Axes axes;
  Expect(listed.rank() == 1, "a shape is no list");
  for (int64_t at = 0; at < listed.shape[0]; ++at) axes.Add(listed.integers()[at * listed.strides[0]]);
  return axes;
}

int64_t ScalarOf(const Tensor& x) { return Expect(x.size() == 1, "a size is no number"), *x.integers(); }

Tensor Shape(const Call& call) {
  const Tensor size(Type::kSigned, {1});
  return *size.integers() = call[0].shape[call[0].Axis(call.Attribute(0))], size;
}

Tensor Reshape(const Call& call) {
  Axes shape = AxesOf(call[1]);
  if (int32_t* open = std::find(shape.of, shape.of + shape.rank, -1); open < shape.of + shape.rank) {
    *open = 1;
    *open = call[0].size() / std::max<int64_t>(shape.Count(), 1);
  }
  return call[0].Reshaped(shape);
}

Tensor Transpose(const Call& call) {
  const Tensor& x = call[0];
  Tensor view = x;
  int taken = 0;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int from = x.Axis(call.Attribute(axis));
    view.shape.Set(axis, x.shape[from]), view.strides.Set(axis, x.strides[from]), taken |= 1 << from;
  }
  return Expect(taken == (1 << x.rank()) - 1, "a transpose repeats an axis"), view;
}

Tensor Slice(const Call& call) {
  const Tensor& x = call[0];
  const int axis = x.Axis(ScalarOf(call[3]));
  const int64_t size = x.shape[axis], step = ScalarOf(call[4]), low = step > 0 ? 0 : -1;
  Expect(step && step > INT32_MIN && step < INT32_MAX, "a slice has no step");
  const auto bound = [&](int64_t at) { return std::clamp(at < 0 ? at + size : at, low, size + low); };
  const int64_t start = bound(ScalarOf(call[1])), count = (bound(ScalarOf(call[2])) - start + step - (step > 0 ? 1 : -1)) / step;
  return x.Sliced(axis, start, std::max<int64_t>(count, 0), step);
}

Tensor Concat(const Call& call) {
  const int axis = call[0].Axis(call.Attribute(0));
  Axes shape = call[0].shape;
  Type type = call[0].type;
  for (size_t at = 1; at < call.node.inputs.size(); ++at) {
    Expect(call[at].rank() == shape.rank, "joined values differ in their axes");
    shape.Set(axis, shape[axis] + call[at].shape[axis]), type = std::max(type, call[at].type);
  }
  const Tensor result(type, shape);
  Tensor part = result.Borrowed();
  for (size_t at = 0; at < call.node.inputs.size(); ++at) {
    const Tensor& x = call[at];
    part.shape.Set(axis, x.shape[axis]);
    Expect(part.shape == x.shape && x.value_bytes() == part.value_bytes(), "joined values differ in their shapes");
    if (part.is_contiguous() && x.is_contiguous()) std::memcpy(part.data, x.data, x.size() * x.value_bytes());
    else x.CopyTo(part);
    if (result.size()) part.data += x.shape[axis] * part.strides[axis] * part.value_bytes();
  }
  return result;
}

Tensor Range(const Call& call) {
  const Tensor result(Type::kSigned, {ScalarOf(call[1])});
  return std::iota(result.integers(), result.integers() + result.size(), 0), result;
}

int64_t Within(int64_t position, int64_t size) { return std::clamp<int64_t>(position < 0 ? position + size : position, 0, size - 1); }

// Takes entries of an axis. An empty axis gives zeros, since ops ask for item 0 of a slot that may have none.
Tensor Gather(const Call& call) {
  const Tensor x = call[0].Contiguous(), positions = call[1].Contiguous();
  const int axis = x.Axis(call.Attribute(0));
  Axes shape;
  int64_t outer = 1, bytes = x.value_bytes();
  for (int at = 0; at < axis; ++at) shape.Add(x.shape[at]), outer *= x.shape[at];
  for (int at = 0; at < positions.rank(); ++at) shape.Add(positions.shape[at]);
  for (int at = axis + 1; at < x.rank(); ++at) shape.Add(x.shape[at]), bytes *= x.shape[at];
  const Tensor result(x.type, shape);
  if (!x.size()) return std::memset(result.data, 0, result.size() * x.value_bytes()), result;
  const auto copy = [&, places = positions.integers(), count = positions.size(), size = x.shape[axis]](auto each) {
    char* out = result.data;
    for (const char* in = x.data; outer--; in += size * each) {
      for (int64_t at = 0; at < count; ++at, out += each) std::memcpy(out, in + Within(places[at], size) * each, each);
    }
  };
  bytes == 4 ? copy(std::integral_constant<int64_t, 4>{}) : copy(bytes);
  return result;
}

Tensor GatherElements(const Call& call) {
  const Tensor &x = call[0], &positions = call[1];
  const int axis = x.Axis(call.Attribute(0));
  Expect(x.shape[axis] && x.rank() == positions.rank(), "there is nothing to take");
  const Tensor first = x.Sliced(axis, 0, 1), result(x.type, positions.shape);
  const Walk<3> walk(result.shape, {&result, &first, &positions});
  walk.Each([&](const auto& starts) {
    for (int64_t at = 0, bytes = x.value_bytes(); at < walk.count(); ++at) {
      const int64_t place = Within(positions.integers()[starts[2] + at * walk.step(2)], x.shape[axis]);
      std::memcpy(result.data + (starts[0] + at) * bytes, x.data + (starts[1] + at * walk.step(1) + place * x.strides[axis]) * bytes, bytes);
    }
  });
  return result;
}

}  // namespace

void AddArranging(Functions& functions) {
  functions.insert({
      {"Shape", Shape}, {"Reshape", Reshape}, {"Transpose", Transpose}, {"Slice", Slice}, {"Concat", Concat}, {"Range", Range},
      {"Expand", [](const Call& call) { return call[0].Broadcast(BroadcastShapes(call[0].shape, AxesOf(call[1]))); }},
      {"Gather", Gather}, {"GatherElements", GatherElements},
  });
}

}  // namespace slotgraph
