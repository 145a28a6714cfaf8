// Parsers of one-example-a-line text. They only find bad lines; their references, in feed/formats/,
// say what is wrong with them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace slotgraph {

struct Limits {
  size_t values;     // in one example
  size_t tags;       // distinct slot names in one call
  size_t bad_lines;  // parsing stops at the one after this many
};

// Lines are numbered from 0. A blank line is neither good nor bad.
struct Lines {
  std::vector<int64_t> good, bad;
};

// Strings in Arrow's layout.
struct Strings {
  std::vector<uint8_t> bytes;
  std::vector<int64_t> offsets{0};

  size_t size() const { return offsets.size() - 1; }
  void Add(std::string_view text) {
    bytes.insert(bytes.end(), text.begin(), text.end());
    offsets.push_back(static_cast<int64_t>(bytes.size()));
  }
  void Truncate(size_t count) {
    offsets.resize(count + 1);
    bytes.resize(offsets.back());
  }
};

enum class Kind { kUnsigned, kSigned, kBool, kFloat, kText };

struct Slot {
  Kind kind;
  size_t width;  // the count is this or, if ragged, any multiple of it
  bool ragged;

  std::vector<uint64_t> wholes{};
  std::vector<float> reals{};
  Strings texts{};
  std::vector<int64_t> offsets{0};
  // The first examples with a value below 0 and with one from 2**63, which `wholes` can't tell apart.
  int64_t first_negative = -1, first_huge = -1;
};

// For each slot in order, a count and that many values.
Lines ParseMultiSlot(std::string_view text, std::vector<Slot>& slots, const Limits& limits);

enum class Layout { kSlotValue, kValueSlot, kLibsvm, kLibffm };

struct Tagged {
  std::string tag;
  Strings values{}, weights{};
  std::vector<int64_t> offsets{};
};

// Tokens that name their own slot. Slots are added in the order in which they first appear.
Lines ParseTagged(std::string_view text, Layout layout, std::vector<Tagged>& slots, const Limits& limits);

}  // namespace slotgraph
