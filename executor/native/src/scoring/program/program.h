// Runs a model's ops on encoded examples. Reference: graph/interpreter.py.
#pragma once

#include "scoring/program/nodes.h"
#include "scoring/program/tables.h"

namespace slotgraph {

// A value for each example or, with offsets, any number of them. One example stands for all of a request's.
struct Column {
  Tensor values, offsets;

  Column() {}
  Column(Tensor values, Tensor offsets) : values(std::move(values)), offsets(std::move(offsets)) {}

  bool is_ragged() const { return offsets.data; }
  int64_t examples() const { return is_ragged() ? offsets.shape[0] - 1 : values.rows(); }
  int64_t Start(int64_t example) const { return is_ragged() ? offsets.integers()[example] : example; }

  // Returns a column in which this one's only example is repeated.
  Column Repeated(int64_t count) const;
};

// A feed or an output.
struct Declared {
  std::string name, dtype;
  Axes item_shape;
  int64_t slot;  // the number of its variable-length slot, or -1
  bool is_batched;
  size_t value;

  Type type() const { return dtype == "int64" ? Type::kSigned : dtype == "uint64" ? Type::kUnsigned : Type::kFloat; }
  Axes ShapeFor(int64_t rows) const;
};

struct Effort {
  bool ranks = false;              // whether the examples are candidates with one context
  int64_t helpers = 0;             // other threads that may share the work
  int64_t most_items = INT32_MAX;  // in all of the request's lists
};

class Program {
 public:
  Program(Part described, const Tables& tables);

  // Returns the outputs, for feeds in the order of `feeds`. Any number of threads may call it.
  std::vector<Column> Run(std::vector<Column> given, int64_t examples, Effort effort) const;

  std::vector<Declared> feeds, outputs;

 private:
  friend class Request;
  friend class Values;

  // The numbers of the values that say how a slot's items divide among the examples.
  struct Slot {
    size_t offsets, owners;
  };

  void AddNode(Part described, const Tables& tables);
  void PlanReleases();

  bool mixes_examples_;
  size_t rows_;                  // the value that has a row for each example, and no data
  std::vector<Slot> slots_;
  std::vector<int64_t> slot_of_;  // for each value that passes between ops: its slot, or -1
  std::vector<Tensor> constants_;  // for each value; empty unless it is one. They borrow from `folded_`
  std::vector<Tensor> folded_;
  std::vector<std::vector<Node>> ops_;
};

}  // namespace slotgraph
