// Runs a program for one example on many at once, one in each SIMD lane. executor/kernels/lanes/ compiles the program.
//
// Each number that the program works on has a slot, which is one vector in the thread's scratch memory. An
// instruction reads its operands' slots from tables, and writes a run of slots.
#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "base/elementary.h"
#include "base/scratch.h"
#include "base/simd.h"
#include "kernels/kernels.h"
#include "kernels/lane_products.h"
#include "kernels/parallel.h"

namespace slotgraph {
namespace {

// In the order of `Code` in executor/kernels/lanes/instructions.py.
enum Code : int32_t {
  kAdd, kSubtract, kMultiply, kDivide, kMaximum, kMinimum, kLess, kLessEqual, kEqual, kSelect,
  kExpOfDifference, kLog, kLog1p, kSqrt, kSigmoid, kTanh, kCopy,
  kSum, kSumOfProducts, kLargest, kMatrixProduct, kLoad, kShare, kStore, kAccumulate,
};

struct Instruction {
  Code code;
  int32_t result, count;  // its first slot, and how many there are
  int32_t sizes[3];       // a sum's terms; a product's depth, rows and columns; or the number of an array
  struct {
    int32_t first_slot, table;
  } operands[3];
};

struct Program {
  int32_t slots, length;

  // The instructions follow, and then the tables.
  const Instruction* begin() const { return reinterpret_cast<const Instruction*>(this + 1); }
  const Instruction* end() const { return begin() + length; }
};

constexpr int64_t kMostTasks = 32;  // however many threads there are, so that sums don't depend on them

template <int kHalf, typename Vector, size_t... kLane>
inline void Interleave(Vector& to, const Vector& x, const Vector& y, std::index_sequence<kLane...>) {
#ifdef __clang__
  to = __builtin_shufflevector(x, y, kLane % 2 * sizeof...(kLane) + kLane / 2 + kHalf...);
#else
  to = __builtin_shuffle(x, y, decltype(x < y){kLane % 2 * sizeof...(kLane) + kLane / 2 + kHalf...});
#endif
}

template <int N, typename Vector>
inline void TransposeSquare(Vector* square) {
#pragma GCC unroll 4
  for (int round = 1; round < N; round *= 2) {
    Vector next[N];
#pragma GCC unroll 8
    for (int at = 0; at < N / 2; ++at) {
      Interleave<0>(next[2 * at], square[at], square[at + N / 2], std::make_index_sequence<N>{});
      Interleave<N / 2>(next[2 * at + 1], square[at], square[at + N / 2], std::make_index_sequence<N>{});
    }
#pragma GCC unroll 16
    for (int at = 0; at < N; ++at) square[at] = next[at];
  }
}

template <typename Wide>
class Machine {
 public:
  static constexpr int kLanes = Wide::kCount;

  Machine(const Program& program, float* const* arrays)
      : program_(program), arrays_(arrays), slots_(reinterpret_cast<Vector*>(ThreadScratch<Machine>(int64_t{program.slots} * kLanes))) {}

  // Broadcasts the values that all examples share to every lane, and zeroes their gradients, which are summed by lane.
  void Begin() const {
    for (const Instruction& each : program_) {
      for (int at = 0; each.code == kShare && at < each.count; ++at) slots_[each.result + at] = arrays_[*each.sizes][at] - Vector{};
      for (int at = 0; each.code == kAccumulate && at < each.count; ++at) slots_[each.result + at] = Vector{};
    }
  }

  void End(int64_t task) const {
    for (const Instruction& each : program_) {
      for (int at = 0; each.code == kAccumulate && at < each.count; ++at) {
        arrays_[*each.sizes][task * each.count + at] = SumOfLanes(slots_[each.result + at]);
      }
    }
  }

  // Runs the program on one vector of examples. Lanes past the last row repeat that row.
  void Run(Range rows) const {
    for (const Instruction& each : program_) Run(each, rows);
  }

 private:
  using Vector = typename Wide::Vector;

  // A table holds eight times each slot's number, so that the processor's addressing can scale it.
  struct Operand {
    const char* first;
    const uint32_t* table;
    const Vector& operator[](int64_t at) const { return *reinterpret_cast<const Vector*>(first + table[at] * (sizeof(Vector) / 8)); }
  };

  void Run(const Instruction& instruction, Range rows) const {
    const auto operand = [&](int at) {
      const auto [first_slot, table] = instruction.operands[at];
      return Operand{reinterpret_cast<const char*>(slots_ + first_slot), reinterpret_cast<const uint32_t*>(&program_) + table};
    };
    const Operand x = operand(0), y = operand(1), z = operand(2);
    Vector* const result = slots_ + instruction.result;
    const int64_t count = instruction.count, terms = *instruction.sizes;
    const Vector zero = {}, one = zero + 1;
    const auto each = [&](auto change) {
      for (int64_t at = 0; at < count; ++at) {
        Vector value = x[at];
        change(value, at);
        result[at] = value;
      }
    };
    switch (instruction.code) {
      case kAdd: return each([&](auto& v, auto at) { v += y[at]; });
      case kSubtract: return each([&](auto& v, auto at) { v -= y[at]; });
      case kMultiply: return each([&](auto& v, auto at) { v *= y[at]; });
      case kDivide: return each([&](auto& v, auto at) { v /= y[at]; });
      case kMaximum: return each([&](auto& v, auto at) { Raise(v, y[at]); });
      case kMinimum: return each([&](auto& v, auto at) { Raise(v = -v, Vector(-y[at])), v = -v; });
      case kLess: return each([&](auto& v, auto at) { v = v < y[at] ? one : zero; });
      case kLessEqual: return each([&](auto& v, auto at) { v = v <= y[at] ? one : zero; });
      case kEqual: return each([&](auto& v, auto at) { v = v == y[at] ? one : zero; });
      case kSelect: return each([&](auto& v, auto at) { const Vector yes = y[at], no = z[at]; v = v != 0 ? yes : no; });
      case kExpOfDifference: return each([&](auto& v, auto at) { Exponentiate(v -= y[at]); });
      case kLog: return each([](auto& v, auto) { TakeLogarithm(v); });
      case kLog1p: return each([](auto& v, auto) { TakeLogarithmOfOnePlus(v); });
      case kSqrt: return each([](auto& v, auto) { TakeRoot(Wide{}, v); });
      case kSigmoid: return each([](auto& v, auto) { TakeSigmoid(v); });
      case kTanh: return each([](auto& v, auto) { TakeTanh(v); });
      case kCopy: return each([](auto&, auto) {});
      case kSum: return Reduce(result, count, terms, 0, [&](auto& v, auto at) { v += x[at]; });
      case kSumOfProducts: return Reduce(result, count, terms, 0, [&](auto& v, auto at) { v += x[at] * y[at]; });
      case kLargest: return Reduce(result, count, terms, -INFINITY, [&](auto& v, auto at) { Raise(v, x[at]); });
      case kMatrixProduct: return Multiply(instruction, x, y, result);
      case kLoad: return Load(arrays_[terms] + rows.begin * count, rows.size(), count, result);
      case kStore: return Store(x, arrays_[terms] + rows.begin * count, rows.size(), count);
      case kShare: return;
      case kAccumulate:
        Vector numbers;
        for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
        for (int64_t at = 0; at < count; ++at) result[at] += numbers < static_cast<float>(rows.size()) ? x[at] : zero;
    }
  }

  // Reduces four results at a time, so that their steps don't wait for each other.
  template <typename Step>
  static void Reduce(Vector* result, int64_t count, int64_t terms, float neutral, Step step) {
    const auto run = [&](auto together, int64_t first) {
      Vector values[together];
      for (int at = 0; at < together; ++at) values[at] = Vector{} + neutral;
      for (int64_t term = first * terms; term < (first + 1) * terms; ++term) {
        for (int at = 0; at < together; ++at) step(values[at], term + at * terms);
      }
      for (int at = 0; at < together; ++at) result[first + at] = values[at];
    };
    int64_t first = 0;
    for (; first + 4 <= count; first += 4) run(std::integral_constant<int, 4>{}, first);
    for (; first < count; ++first) run(std::integral_constant<int, 1>{}, first);
  }

  static void Multiply(const Instruction& instruction, Operand x, Operand y, Vector* result) {
    const int64_t depth = instruction.sizes[0], rows = instruction.sizes[1], columns = instruction.sizes[2];
    for (Vector* end = result + instruction.count; result != end; result += rows * columns) {
      LaneProduct<Wide>(depth, rows, columns).Multiply(x, y, result);
      x.table += depth * rows, y.table += depth * columns;
    }
  }

  static void Load(const float* from, int64_t rows, int64_t width, Vector* to) {
    const auto row = [&](int lane) { return from + std::min<int64_t>(lane, rows - 1) * width; };
    for (int64_t column = 0; width < kLanes && column < width; ++column) {
      for (int lane = 0; lane < kLanes; ++lane) to[column][lane] = row(lane)[column];
    }
    for (int64_t next = 0; width >= kLanes && next < width; next += kLanes) {
      const int64_t column = std::min(next, width - kLanes);
      Vector square[kLanes];
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) square[lane] = Wide::At(row(lane) + column);
      TransposeSquare<kLanes>(square);
#pragma GCC unroll 16
      for (int at = 0; at < kLanes; ++at) to[column + at] = square[at];
    }
  }

  static void Store(Operand from, float* to, int64_t rows, int64_t width) {
    for (int64_t column = 0; width < kLanes && column < width; ++column) {
      for (int lane = 0; lane < rows; ++lane) to[lane * width + column] = from[column][lane];
    }
    for (int64_t next = 0; width >= kLanes && next < width; next += kLanes) {
      const int64_t column = std::min(next, width - kLanes);
      Vector square[kLanes];
#pragma GCC unroll 16
      for (int at = 0; at < kLanes; ++at) square[at] = from[column + at];
      TransposeSquare<kLanes>(square);
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) Wide::At(to + std::min<int64_t>(lane, rows - 1) * width + column) = square[lane];
    }
  }

  const Program& program_;
  float* const* arrays_;
  Vector* slots_;
};

// Runs a program on a batch. It numbers its arrays as the operands and then the results. Rows from `count` on are
// padding, which is zeros in a gradient, and otherwise repeats the first row.
ffi::Error RunInLanes(ffi::ThreadPool pool, Ints words, Ints count, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      int64_t capacity, bool is_gradient) {
  const Program& program = *reinterpret_cast<const Program*>(words.typed_data());
  std::vector<float*> arrays;
  for (size_t at = 0; at < operands.size(); ++at) arrays.push_back(operands.get<Floats>(at).value().typed_data());
  for (size_t at = 0; at < results.size(); ++at) arrays.push_back(ToFill(*results.get<Floats>(at).value()));
  const int64_t rows = std::max(*count.typed_data(), 1), tasks = std::min(PartsOf(rows, 16), kMostTasks);
  struct Sum {
    float* total;
    int64_t size;
    std::vector<float> of_tasks;
  };
  std::vector<Sum> sums;
  for (const Instruction& each : program) {
    if (each.code != kAccumulate) continue;
    sums.push_back({arrays[*each.sizes], each.count, std::vector<float>(tasks * each.count)});
    arrays[*each.sizes] = sums.back().of_tasks.data();
  }
  ParallelFor(pool, tasks, [&](int64_t task) {
    Vectorised([&](auto wide) {
      const Machine<decltype(wide)> machine(program, arrays.data());
      const Range own = EvenPart(rows, 16, task, tasks);
      machine.Begin();
      for (int64_t row = own.begin; row < own.end; row += wide.kCount) machine.Run({row, std::min(row + wide.kCount, own.end)});
      machine.End(task);
    });
  });
  for (const Instruction& each : program) {
    for (int64_t row = rows; each.code == kStore && row < capacity; ++row) {
      float *first = arrays[*each.sizes], *to = first + row * each.count;
      is_gradient ? std::fill_n(to, each.count, 0.0f) : std::copy_n(first, each.count, to);
    }
  }
  for (const Sum& sum : sums) {
    std::fill_n(sum.total, sum.size, 0.0f);
    for (int64_t task = 0; task < tasks; ++task) {
      for (int64_t at = 0; at < sum.size; ++at) sum.total[at] += sum.of_tasks[task * sum.size + at];
    }
  }
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphRunInLanes, RunInLanes,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Ints>().Arg<Ints>().RemainingArgs().RemainingRets()
                                  .Attr<int64_t>("capacity").Attr<bool>("is_gradient"));

}  // namespace slotgraph
