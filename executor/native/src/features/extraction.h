// The first half of the feature plan, which turns cells into keys and numbers. Reference:
// executor/data/features/plan/reference.py.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/id_map.h"
#include "features/cells.h"
#include "features/extracted.h"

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
              kSampleWeight, kGroup, kExampleId, kTime, kJoin, kNanoseconds, kKinds };

  Kind kind;
  std::vector<size_t> inputs;
  size_t size;
  std::string separator, pattern;
  std::vector<uint64_t> keys;
  std::vector<double> numbers;
  std::optional<uint64_t> last_raw;
  bool is_part, may_lack;
  const SideTable* table = nullptr;  // only for a join
};

struct Plan {
  std::vector<Step> steps;
  int version;                    // of the rules by which cells are read
  std::vector<uint64_t> missing;  // the keys of further values that stand for a missing one
  bool null_words;                // whether words such as NA are missing values
  std::vector<Notation> notations;  // of each input
};

// What a source of cells says about them.
struct Source {
  bool decimal_comma, only_ids;
  size_t most_items;  // in one example's list
};

// Runs the plan. Returns false if any cell is one that the reference refuses, or that only the reference can read.
bool Extract(const Plan& plan, std::vector<const Cells*> inputs, Source source, ExtractedWriter* out);

}  // namespace slotgraph
