// The first half of the feature plan, which turns cells into keys and numbers. Reference:
// executor/data/features/plan/reference.py.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/description.h"
#include "features/cells.h"
#include "features/extracted.h"
#include "text/times.h"

namespace slotgraph {

struct SideTable {
  IdMap rows;
  std::vector<Cells> columns;
  // With times, a key has the rows from its start to the next key's, in order of time.
  std::vector<double> times;
  std::vector<size_t> starts;
};

// The fields of executor/data/features/plan/steps.py's FeatureStep, which describes them.
struct Step {
  enum Kind { kCategory, kCross, kSequence, kText, kNumbers, kTimePart, kBinaryLabel, kPositiveLabel, kNumberLabel,
              kSampleWeight, kGroup, kExampleId, kTime, kJoin, kNanoseconds, kClassLabel, kKinds };

  Kind kind;
  std::vector<size_t> inputs;
  size_t size;
  std::string separator, pattern;
  std::vector<uint64_t> keys;
  std::vector<double> numbers;
  std::optional<uint64_t> last_raw;
  bool is_part, may_lack;
  Zone zone = {};                              // it has no offsets unless a time is read in one
  std::shared_ptr<const SideTable> table = {};  // only for a join
};

struct Plan {
  std::vector<Step> steps;
  int version;                    // of the rules by which cells are read
  std::vector<uint64_t> missing;  // the keys of further values that stand for a missing one
  bool null_words;                // whether words such as NA are missing values
  std::vector<Notation> notations;  // of each input
  std::vector<std::string> fixed;   // each input's text in every row, if the source lacks it
};

// Reads what executor/data/features/plan/extraction.py describes.
Plan ReadPlan(Part described);

// What a source of cells says about them.
struct Source {
  bool decimal_comma, only_ids;
  size_t most_items;            // in one example's list
  size_t most_total = INT32_MAX;  // in one column's lists
};

// Why a cell, or a row's list, was refused.
struct Refusal {
  size_t input;
  std::string why;  // completes a sentence about the column
  bool is_too_large;
};

// Runs the plan, or returns its first refusal. An input with one row stands for that row in every example, and an
// output has one row if all of its inputs have.
std::optional<Refusal> Extract(const Plan& plan, std::vector<const Cells*> inputs, Source source, ColumnSink* out);

}  // namespace slotgraph
