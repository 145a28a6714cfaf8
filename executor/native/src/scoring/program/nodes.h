// The few array functions that every op is lowered to, by executor/export/native/program.py. Most have the names and
// the meanings of ONNX's.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "scoring/program/gather.h"
#include "scoring/program/tensor.h"

namespace slotgraph {

struct Call;
using Function = Tensor (*)(const Call&);
using Functions = std::unordered_map<std::string, Function>;

struct Node {
  Function function;
  std::vector<size_t> inputs;  // the numbers of values
  size_t output;
  std::vector<int64_t> attributes;
  std::vector<std::string> texts;  // for its errors
  std::vector<Read> reads;         // a lookup's
  std::vector<size_t> last_reads;  // the values that no later node needs
};

// The values of some of a request's examples.
class Scope {
 public:
  virtual const Tensor& Get(size_t value) = 0;

  // Returns the value as its one example has it, if all the examples are known to share it. Otherwise returns null.
  virtual const Tensor* Shared(size_t value) = 0;

  int64_t first = 0, examples = 0;
  bool ranks = false;   // whether the examples are candidates with one context
  bool shares = false;  // whether any value is shared

 protected:
  ~Scope() = default;
};

struct Call {
  const Node& node;
  Scope& scope;

  size_t Input(size_t at) const { return Expect(at < node.inputs.size(), "a node lacks an input"), node.inputs[at]; }
  const Tensor& operator[](size_t at) const { return scope.Get(Input(at)); }
  int64_t Attribute(size_t at) const { return Expect(at < node.attributes.size(), "a node lacks an attribute"), node.attributes[at]; }
  const std::string& Text(size_t at) const { return Expect(at < node.texts.size(), "a node lacks a text"), node.texts[at]; }

  // Returns the request's example that has this row of a value. `offsets` is the input that has its slot's, if any.
  int64_t ExampleOf(int64_t row, int64_t offsets) const {
    if (offsets < 0) return scope.first + row;
    const Tensor own = (*this)[offsets].Contiguous();
    return scope.first + (std::upper_bound(own.integers(), own.integers() + own.size(), row) - own.integers()) - 1;
  }
};

void AddElementwise(Functions& functions);
void AddArranging(Functions& functions);
void AddProducts(Functions& functions);
void AddLookups(Functions& functions);

}  // namespace slotgraph
