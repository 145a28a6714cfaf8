// The nodes that do arithmetic: value by value, or along axes.
#include <cmath>
#include <cstring>

#include "base/elementary.h"
#include "scoring/program/nodes.h"
#include "text/score_text.h"

namespace slotgraph {
namespace {

using Exact = __int128;  // holds both signed and unsigned values

Exact ExactOf(const Tensor& x, int64_t at) {
  const int64_t value = reinterpret_cast<const int64_t*>(x.data)[at];
  return x.type == Type::kUnsigned ? Exact{static_cast<uint64_t>(value)} : Exact{value};
}

// Applies `change(lanes, vector)` in place to a copy. The last values go through a whole vector too, so that a value's
// result doesn't depend on its place.
template <typename Change>
Tensor EachVector(const Tensor& x, Change change) {
  const Tensor given = x.Contiguous();
  Tensor result(Type::kFloat, x.shape);
  Vectorised([&, in = given.floats(), out = result.floats(), count = x.size()](auto lanes) {
    for (int64_t at = 0; at < count; at += lanes.kCount) {
      typename decltype(lanes)::Vector value = {};
      const bool is_whole = at + lanes.kCount <= count;
      if (is_whole) value = lanes.At(in + at);
      else std::memcpy(&value, in + at, (count - at) * sizeof(float));
      change(lanes, value);
      if (is_whole) lanes.At(out + at) = value;
      else std::memcpy(out + at, &value, (count - at) * sizeof(float));
    }
  });
  return result;
}

// Sets each value of a new tensor to `value(x, at)`.
template <typename Value, typename Of>
Tensor EachValue(const Tensor& x, Type type, Of value) {
  const Tensor given = x.Contiguous();
  Tensor result(type, x.shape);
  for (int64_t at = 0, count = x.size(); at < count; ++at) reinterpret_cast<Value*>(result.data)[at] = value(given, at);
  return result;
}

template <float (*kFunction)(float)>
Tensor EachFloat(const Call& call) {
  return EachValue<float>(call[0], Type::kFloat, [](const Tensor& x, int64_t at) { return kFunction(x.floats()[at]); });
}

// Sets out = combine(x, y). `out` may be `x`, with a stride of 0 on the axes that are reduced.
template <bool kIsWorthVectors = true, typename Combine>
void CombineFloats(const Axes& shape, const Tensor& out, const Tensor& x, const Tensor& y, Combine combine) {
  const Walk<3> walk(shape, {&out, &x, &y});
  const auto run = [&, to = out.floats(), first = x.floats(), second = y.floats(), count = walk.count()](auto out_step, auto x_step, auto y_step) {
    walk.Each([=](const auto& starts) {
#pragma GCC ivdep
      for (int64_t at = 0; at < count; ++at) to[starts[0] + at * out_step] = combine(first[starts[1] + at * x_step], second[starts[2] + at * y_step]);
    });
  };
  constexpr std::integral_constant<int64_t, 0> kSame;
  constexpr std::integral_constant<int64_t, 1> kNext;
  const int steps = walk.step(0) == 1 && !((walk.step(1) | walk.step(2)) >> 1) ? walk.step(1) + 2 * walk.step(2) : 0;
  if constexpr (kIsWorthVectors) {
    if (steps) return Vectorised([&](auto) { steps == 3 ? run(kNext, kNext, kNext) : steps == 1 ? run(kNext, kNext, kSame) : run(kNext, kSame, kNext); });
  }
  walk.Each([&, to = out.floats(), first = x.floats(), second = y.floats()](const auto& starts) {
    for (int64_t at = 0; at < walk.count(); ++at) {
      to[starts[0] + at * walk.step(0)] = combine(first[starts[1] + at * walk.step(1)], second[starts[2] + at * walk.step(2)]);
    }
  });
}

template <typename Value, typename Combine>
void CombineIntegers(const Axes& shape, const Tensor& out, const Tensor& x, const Tensor& y, Combine combine) {
  x.integers(), y.integers();
  const Walk<3> walk(shape, {&out, &x, &y});
  walk.Each([&](const auto& starts) {
    for (int64_t at = 0; at < walk.count(); ++at) {
      const auto value = combine(ExactOf(x, starts[1] + at * walk.step(1)), ExactOf(y, starts[2] + at * walk.step(2)));
      reinterpret_cast<Value*>(out.data)[starts[0] + at * walk.step(0)] = static_cast<Value>(value);
    }
  });
}

// Each of these combines two floats, or two integers.
struct Add { template <typename T> T operator()(T x, T y) const { return x + y; } };
struct Subtract { template <typename T> T operator()(T x, T y) const { return x - y; } };
struct Larger { template <typename T> T operator()(T x, T y) const { return (x > y) | (x != x) ? x : y; } };
struct Smaller { template <typename T> T operator()(T x, T y) const { return (x < y) | (x != x) ? x : y; } };
struct Less { template <typename T> float operator()(T x, T y) const { return x < y; } };
struct LessOrEqual { template <typename T> float operator()(T x, T y) const { return x <= y; } };
struct Equal { template <typename T> float operator()(T x, T y) const { return x == y; } };

struct Multiply {
  float operator()(float x, float y) const { return x * y; }
  Exact operator()(Exact x, Exact y) const { return static_cast<uint64_t>(x) * static_cast<uint64_t>(y); }
};

struct Divide {
  float operator()(float x, float y) const { return x / y; }
  Exact operator()(Exact x, Exact y) const { return y ? x / y : 0; }
};

struct Remainder {
  float operator()(float x, float y) const { return std::fmod(x, y); }
  Exact operator()(Exact x, Exact y) const { return !y ? 0 : x >= 0 && y > 0 ? static_cast<uint64_t>(x) % static_cast<uint64_t>(y) : (x % y + y) % y; }
};

struct Power {
  float operator()(float x, float y) const { return y == 2 ? x * x : std::pow(x, y); }
  Exact operator()(Exact, Exact) const { Damaged("an integer has a power"); }
};

template <typename Combine, bool kIsWorthVectors = true>
Tensor Binary(const Call& call) {
  const Tensor &x = call[0], &y = call[1];
  constexpr bool kCompares = std::is_same_v<decltype(Combine{}(Exact{}, Exact{})), float>;
  Tensor result(kCompares ? Type::kFloat : std::max(x.type, y.type), BroadcastShapes(x.shape, y.shape));
  if (x.type == Type::kFloat) CombineFloats<kIsWorthVectors>(result.shape, result, x, y, Combine{});
  else CombineIntegers<std::conditional_t<kCompares, float, int64_t>>(result.shape, result, x, y, Combine{});
  return result;
}

template <typename Value>
void Choose(const Tensor& result, const Tensor& condition, const Tensor& x, const Tensor& y) {
  const Walk<4> walk(result.shape, {&result, &condition, &x, &y});
  walk.Each([&, holds = condition.floats()](const auto& starts) {
    Value* __restrict out = reinterpret_cast<Value*>(result.data) + starts[0];
    const Value *first = reinterpret_cast<const Value*>(x.data) + starts[2], *second = reinterpret_cast<const Value*>(y.data) + starts[3];
    for (int64_t at = 0, count = walk.count(); at < count; ++at) {
      const Value one = first[at * walk.step(2)], other = second[at * walk.step(3)];
      const Value mask = -static_cast<Value>(holds[starts[1] + at * walk.step(1)] != 0);  // a branch would be a coin toss
      out[at] = (one & mask) | (other & ~mask);
    }
  });
}

Tensor Where(const Call& call) {
  typedef uint32_t FloatBits __attribute__((may_alias));
  const Tensor &condition = call[0], &x = call[1], &y = call[2];
  Expect(x.value_bytes() == y.value_bytes(), "floats and integers are mixed");
  Tensor result(std::max(x.type, y.type), BroadcastShapes(condition.shape, BroadcastShapes(x.shape, y.shape)));
  x.type == Type::kFloat ? Choose<FloatBits>(result, condition, x, y) : Choose<uint64_t>(result, condition, x, y);
  return result;
}

Tensor Cast(const Call& call) {
  Expect(call.Attribute(0) >= 0 && call.Attribute(0) < static_cast<int>(Type::kCount), "a type is unknown");
  const auto type = static_cast<Type>(call.Attribute(0));
  Tensor x = call[0];
  if ((type == Type::kFloat) == (x.type == Type::kFloat)) return x.type = type, x;
  if (type == Type::kFloat) return EachValue<float>(x, type, [](const Tensor& own, int64_t at) { return static_cast<float>(ExactOf(own, at)); });
  return EachValue<int64_t>(x, type, [](const Tensor& own, int64_t at) {
    return std::abs(own.floats()[at]) < 0x1p64f ? static_cast<int64_t>(static_cast<Exact>(own.floats()[at])) : 0;
  });
}

template <bool kAlways>
Tensor Negated(const Call& call) {
  if (call[0].type == Type::kFloat) return EachVector(call[0], [](auto, auto& x) { x = kAlways ? -x : x < 0 ? -x : x; });
  return EachValue<int64_t>(call[0], call[0].type, [](const Tensor& x, int64_t at) {
    return static_cast<int64_t>(kAlways || ExactOf(x, at) < 0 ? -ExactOf(x, at) : ExactOf(x, at));
  });
}

// Reduces the middle of three axes, such as an example's fields, in order. The totals stay in registers meanwhile.
template <typename Combine>
void ReduceFields(const Tensor& x, const Tensor& result) {
  Vectorised([in = x.floats(), out = result.floats(), rows = x.shape[0], fields = x.shape[1], width = x.shape[2]](auto) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < width; column += 8) {
        float totals[8];
        std::copy_n(out + row * width + column, 8, totals);
        for (int64_t field = row * fields; field < (row + 1) * fields; ++field) {
#pragma GCC unroll 1
          for (int at = 0; at < 8; ++at) totals[at] = Combine{}(totals[at], in[field * width + column + at]);
        }
        std::copy_n(totals, 8, out + row * width + column);
      }
    }
  });
}

// Reduces the axes of its attributes, which follow whether they are kept.
template <typename Combine>
Tensor Reduce(const Call& call, float neutral) {
  const Tensor& x = call[0];
  Axes kept = x.shape, dropped;
  int reduced = 0;
  for (size_t at = 1; at < call.node.attributes.size(); ++at) reduced |= 1 << x.Axis(call.Attribute(at)), kept.Set(x.Axis(call.Attribute(at)), 1);
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (!(reduced >> axis & 1)) dropped.Add(kept[axis]);
  }
  const Tensor result(x.type, kept);
  if (x.type != Type::kFloat) {
    const int64_t lowest = x.type == Type::kSigned ? INT64_MIN : 0;
    std::fill_n(result.integers(), result.size(), neutral < 0 ? lowest : neutral > 0 ? ~lowest : 0);
    CombineIntegers<int64_t>(x.shape, result, result, x, Combine{});
    return call.Attribute(0) ? result : result.Reshaped(dropped);
  }
  std::fill_n(result.floats(), result.size(), neutral);
  if (const Walk<2> walk(x.shape, {&result, &x}); walk.step(0) == 0 && walk.step(1) == 1) {
    walk.Each([count = walk.count(), neutral, out = result.floats(), values = x.floats()](const auto& starts) {
      constexpr int kLanes = 8;  // whatever the processor, so that every one adds in the same order
      float lanes[kLanes], total = out[starts[0]];
      std::fill_n(lanes, kLanes, neutral);
      const float *in = values + starts[1], *end = in + count;
      for (; end - in >= kLanes; in += kLanes) {
        for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = Combine{}(lanes[lane], in[lane]);
      }
      for (; in < end; ++in) total = Combine{}(total, *in);
      for (int lane = 0; lane < kLanes / 2; ++lane) total = Combine{}(total, Combine{}(lanes[lane], lanes[lane + kLanes / 2]));
      out[starts[0]] = total;
    });
  } else if (x.rank() == 3 && reduced == 2 && x.is_contiguous() && x.shape[2] % 8 == 0) {
    ReduceFields<Combine>(x, result);
  } else {
    CombineFloats(x.shape, result, result, x, Combine{});
  }
  return call.Attribute(0) ? result : result.Reshaped(dropped);
}

// Reduces the rows of input 0 by their owners, input 1, into as many rows as input 2 says.
template <typename Combine>
Tensor ReduceSegments(const Call& call, float neutral) {
  const Tensor x = call[0].Contiguous(), owners = call[1].Contiguous(), count = call[2];
  Expect(x.rows() == owners.size() && count.size() == 1, "items and their owners differ");
  Axes shape = x.shape;
  shape.Set(0, *count.integers());
  const Tensor result(Type::kFloat, shape);
  std::fill_n(result.floats(), result.size(), neutral);
  for (int64_t row = 0, width = result.strides[0]; row < x.rows(); ++row) {
    const int64_t owner = owners.integers()[row];
    Expect(owner >= 0 && owner < shape[0], "an item has no owner");
    float* out = result.floats() + owner * width;
    std::transform(out, out + width, x.floats() + row * width, out, Combine{});
  }
  return result;
}

Tensor CumulativeSum(const Call& call) {
  const Tensor result = call[0].Copied();
  const int axis = result.Axis(call.Attribute(0));
  for (int64_t at = 1; at < result.shape[axis]; ++at) {
    const Tensor own = result.Sliced(axis, at, 1), before = result.Sliced(axis, at - 1, 1);
    own.type == Type::kFloat ? CombineFloats(own.shape, own, own, before, Add{}) : CombineIntegers<int64_t>(own.shape, own, own, before, Add{});
  }
  return result;
}

// Finds the positions of the largest values along the last axis, largest first. The earlier one wins a tie.
Tensor TopPositions(const Call& call) {
  const Tensor x = call[0].Contiguous();
  const int64_t k = call.Attribute(0), width = x.shape[x.Axis(-1)];
  Expect(k > 0 && k <= width, "there are too few values to choose from");
  Axes shape = x.shape;
  shape.Set(x.Axis(-1), k);
  const Tensor result(Type::kSigned, shape);
  std::vector<int64_t> order(width);
  for (int64_t row = 0, rows = x.size() / width; row < rows; ++row) {
    const auto is_less = [&](int64_t a, int64_t b) {
      if (x.type != Type::kFloat) return ExactOf(x, row * width + a) < ExactOf(x, row * width + b);
      return std::fmax(x.floats()[row * width + a], -INFINITY) < std::fmax(x.floats()[row * width + b], -INFINITY);
    };
    for (int64_t at = 0; at < width; ++at) order[at] = at;
    std::partial_sort(order.begin(), order.begin() + k, order.end(), [&](int64_t a, int64_t b) { return is_less(b, a) || (!is_less(a, b) && a < b); });
    std::copy_n(order.begin(), k, result.integers() + row * k);
  }
  return result;
}

// Refuses the first value of input 1 for which input 0 is false.
Tensor Check(const Call& call) {
  const Tensor good = call[0].Contiguous(), x = call[1].Contiguous();
  Expect(good.shape == x.shape, "a check has the wrong shape");
  const int64_t at = std::find(good.floats(), good.floats() + good.size(), 0.0f) - good.floats();
  if (at == good.size()) return good;
  std::string value = x.type == Type::kFloat      ? ScoreLines(x.floats() + at, 1, 1)
                      : x.type == Type::kUnsigned ? std::to_string(static_cast<uint64_t>(x.integers()[at]))
                                                  : std::to_string(x.integers()[at]);
  value.resize(std::min(value.find('\n'), value.size()));
  throw Failure(Failure::kBadRows, call.Text(0) + value + call.Text(1), call.ExampleOf(at / (x.size() / x.rows()), call.Attribute(0)));
}

}  // namespace

void AddElementwise(Functions& functions) {
  functions.insert({
      {"Exp", [](const Call& call) { return EachVector(call[0], [](auto, auto& x) { Exponentiate(x); }); }},
      {"Log", [](const Call& call) { return EachVector(call[0], [](auto, auto& x) { TakeLogarithm(x); }); }},
      {"Log1p", [](const Call& call) { return EachVector(call[0], [](auto, auto& x) { TakeLogarithmOfOnePlus(x); }); }},
      {"Tanh", [](const Call& call) { return EachVector(call[0], [](auto, auto& x) { TakeTanh(x); }); }},
      {"Sigmoid", [](const Call& call) { return EachVector(call[0], [](auto, auto& x) { TakeSigmoid(x); }); }},
      {"Sqrt", [](const Call& call) { return EachVector(call[0], [](auto lanes, auto& x) { TakeRoot(lanes, x); }); }},
      {"Relu", [](const Call& call) { return EachVector(call[0], [](auto lanes, auto& x) { Rectify(lanes, x); }); }},
      {"Not", [](const Call& call) { return EachVector(call[0], [](auto, auto& x) { x = 1 - x; }); }},
      {"Erf", EachFloat<erff>}, {"Round", EachFloat<nearbyintf>}, {"Neg", Negated<true>}, {"Abs", Negated<false>},
      {"Add", Binary<Add>}, {"Sub", Binary<Subtract>}, {"Mul", Binary<Multiply>}, {"Div", Binary<Divide>},
      {"Max", Binary<Larger>}, {"Min", Binary<Smaller>}, {"And", Binary<Multiply>}, {"Or", Binary<Larger>},
      {"Mod", Binary<Remainder, false>}, {"Pow", Binary<Power, false>},
      {"Less", Binary<Less>}, {"LessOrEqual", Binary<LessOrEqual>}, {"Equal", Binary<Equal>},
      {"Where", Where}, {"Cast", Cast}, {"CumSum", CumulativeSum}, {"TopPositions", TopPositions}, {"Check", Check},
      {"ReduceSum", [](const Call& call) { return Reduce<Add>(call, 0); }},
      {"ReduceMax", [](const Call& call) { return Reduce<Larger>(call, -INFINITY); }},
      {"ReduceMin", [](const Call& call) { return Reduce<Smaller>(call, INFINITY); }},
      {"SegmentSum", [](const Call& call) { return ReduceSegments<Add>(call, 0); }},
      {"SegmentMax", [](const Call& call) { return ReduceSegments<Larger>(call, -INFINITY); }},
  });
}

}  // namespace slotgraph
