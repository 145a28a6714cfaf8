// Parsers of text with one example on each line. They only find bad lines; their references, in executor/data/formats/,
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

// The numbers of the good and the bad lines, counted from 0. A blank line is neither.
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
};

enum class Kind { kUnsigned, kSigned, kBool, kFloat, kText };

struct Slot {
  Kind kind;
  size_t width;  // the count is this or, if ragged, any multiple of it
  bool ragged;
  // The first examples with a value below 0 and with one from 2**63, which 64 bits can't tell apart.
  int64_t first_negative = -1, first_huge = -1;
};

// Bounds the size of a text's records. A token of two bytes can take eight, and the last needs no separator.
constexpr size_t MaxRecordBytes(size_t text_bytes) { return 4 * text_bytes + 16; }

// Parses lines that have, for each slot in order, a count and that many values. Each example becomes a record, as in
// features/records.h, in which a text slot is the bytes from its first value to its last. `out` must have
// MaxRecordBytes of room.
Lines ParseMultiSlot(std::string_view text, std::vector<Slot>& slots, const Limits& limits, uint8_t* out,
                     std::vector<int64_t>& offsets);

enum class Layout { kSlotValue, kValueSlot, kLibsvm, kLibffm, kWeightedLibsvm, kVowpalWabbit };

struct Entry {
  std::string_view tag, value, weight;
};

struct Tagged {
  std::string tag;
  Strings values{}, weights{};
  std::vector<int64_t> offsets{};
};

// Parses lines whose tokens name their own slot. Slots are added in the order in which they first appear.
Lines ParseTagged(std::string_view text, Layout layout, std::vector<Tagged>& slots, const Limits& limits);

}  // namespace slotgraph
