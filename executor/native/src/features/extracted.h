// Examples as keys and numbers, in one flat buffer. The layout and the reference are in
// executor/data/features/plan/buffers.py.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "features/cells.h"

namespace slotgraph {

// The key of a missing value, which is that of empty text.
constexpr uint64_t kMissingKey = 0xf52a15e9a9b5e89b;

inline uint64_t BitsOf(double number) {
  uint64_t bits;
  std::memcpy(&bits, &number, sizeof bits);
  return bits;
}

inline double NumberOf(uint64_t bits) {
  double number;
  std::memcpy(&number, &bits, sizeof number);
  return number;
}

// Returns 0 for NaN, and otherwise 1 plus the count of boundaries up to `number`. The binary search has no branches.
inline uint64_t BucketOf(const std::vector<double>& boundaries, double number) {
  size_t first = 0, count = boundaries.size();
  for (; count > 1; count -= count / 2) first += boundaries[first + count / 2] <= number ? count / 2 : 0;
  return number != number ? 0 : 1 + first + (count && boundaries[first] <= number);
}

struct ColumnHeader {
  uint32_t values, items;
  uint8_t value_bytes, code_bytes, ragged, unused[5];
};

// Takes the columns that the feature plan extracts. `offsets` is empty unless a column is ragged.
class ColumnSink {
 public:
  virtual void Add(const Coded& column, const std::vector<uint32_t>& offsets) = 0;
  virtual void AddText(std::string_view bytes, const std::vector<uint32_t>& offsets) = 0;

 protected:
  ~ColumnSink() = default;
};

class ExtractedWriter final : public ColumnSink {
 public:
  explicit ExtractedWriter(uint64_t rows) : words_{rows} {}

  void Add(const Coded& column, const std::vector<uint32_t>& offsets) override {
    const size_t values = column.values.size(), items = column.codes.size();
    const uint8_t code_bytes = values <= 1 << 8 ? 1 : values <= 1 << 16 ? 2 : 4;
    AddHeader(values, items, sizeof(uint64_t), code_bytes, offsets);
    Append<uint64_t>(column.values);
    code_bytes == 1 ? Append<uint8_t>(column.codes) : code_bytes == 2 ? Append<uint16_t>(column.codes) : Append<uint32_t>(column.codes);
  }

  void AddText(std::string_view bytes, const std::vector<uint32_t>& offsets) override {
    AddHeader(bytes.size(), bytes.size(), 1, 0, offsets);
    Append<char>(bytes);
  }

  // Adds a column without codes, and returns its values for the caller to fill.
  void* AddUncoded(size_t items, uint8_t value_bytes, const std::vector<uint32_t>& offsets) {
    AddHeader(items, items, value_bytes, 0, offsets);
    const size_t first = words_.size();
    words_.resize(first + (items * value_bytes + 7) / 8);
    return words_.data() + first;
  }

  std::vector<uint64_t>& words() { return words_; }

 private:
  void AddHeader(uint32_t values, uint32_t items, uint8_t value_bytes, uint8_t code_bytes, const std::vector<uint32_t>& offsets) {
    const ColumnHeader header{values, items, value_bytes, code_bytes, !offsets.empty(), {}};
    Append<char>(std::string_view(reinterpret_cast<const char*>(&header), sizeof header));
    Append<uint32_t>(offsets);
  }

  template <typename T, typename Items>
  void Append(const Items& items) {
    const size_t first = words_.size();
    words_.resize(first + (items.size() * sizeof(T) + 7) / 8);
    using Stored [[gnu::may_alias]] = T;
    Stored* __restrict out = reinterpret_cast<Stored*>(words_.data() + first);
    const auto* given = items.data();
    for (size_t at = 0, count = items.size(); at < count; ++at) out[at] = given[at];
  }

  std::vector<uint64_t> words_;
};

struct ExtractedColumn : ColumnHeader {
  const uint32_t* offsets;  // null unless it is ragged
  const void *value_data, *code_data;

  uint64_t Value(size_t code) const { return static_cast<const uint64_t*>(value_data)[code]; }

  // Calls visit(code_of), where code_of maps an item's position to the index of its value.
  template <typename Visit>
  void WithCodes(Visit visit) const {
    const auto typed = [&](auto type) {
      visit([codes = static_cast<const decltype(type)*>(code_data)](size_t at) -> size_t { return codes[at]; });
    };
    if (code_bytes == 0) return visit([](size_t at) { return at; });
    code_bytes == 1 ? typed(uint8_t{}) : code_bytes == 2 ? typed(uint16_t{}) : typed(uint32_t{});
  }
};

// Reads a buffer of extracted examples. It may come from a cache file, so every size and code is checked first.
class Extracted {
 public:
  Extracted(const uint64_t* words, size_t count) : next_(words), left_(count) {
    rows = *static_cast<const uint64_t*>(Take(sizeof rows));
    Require(rows < UINT32_MAX);
    while (left_) columns.push_back(TakeColumn());
  }

  // Returns the column with this number. It must have `width` items in each row or, if that is 0, be ragged.
  const ExtractedColumn& Column(size_t number, size_t width, size_t value_bytes = sizeof(uint64_t)) const {
    Require(number < columns.size());
    const ExtractedColumn& column = columns[number];
    Require(column.value_bytes == value_bytes && (width ? !column.ragged && column.items == rows * width : column.ragged));
    return column;
  }

  static void Require(bool holds) {
    if (!holds) throw std::invalid_argument("the extracted examples are malformed");
  }

  uint64_t rows;
  std::vector<ExtractedColumn> columns;

 private:
  const void* Take(size_t bytes) {
    const size_t words = (bytes + 7) / 8;
    Require(words <= left_);
    left_ -= words, next_ += words;
    return next_ - words;
  }

  ExtractedColumn TakeColumn() {
    ExtractedColumn column{};
    std::memcpy(static_cast<ColumnHeader*>(&column), Take(sizeof(ColumnHeader)), sizeof(ColumnHeader));
    if (column.ragged) {
      column.offsets = static_cast<const uint32_t*>(Take((rows + 1) * sizeof(uint32_t)));
      Require(column.offsets[0] == 0 && column.offsets[rows] == column.items);
      Require(std::is_sorted(column.offsets, column.offsets + rows + 1));
    }
    Require(column.code_bytes <= 2 || column.code_bytes == 4);
    column.value_data = Take(size_t{column.values} * column.value_bytes);
    column.code_data = Take(size_t{column.items} * column.code_bytes);
    const auto fits = [&](auto largest) {
      const auto* codes = static_cast<const decltype(largest)*>(column.code_data);
      for (size_t at = 0; at < column.items; ++at) largest = std::max(largest, codes[at]);
      return column.items == 0 || largest < column.values;
    };
    const uint8_t bytes = column.code_bytes;
    Require(bytes == 0 ? column.items == column.values : bytes == 1 ? fits(uint8_t{}) : bytes == 2 ? fits(uint16_t{}) : fits(uint32_t{}));
    return column;
  }

  const uint64_t* next_;
  size_t left_;
};

struct ChosenRows {
  Extracted examples;
  const int64_t* rows;
  size_t count;
};

// Returns a buffer with the chosen rows of all the parts.
inline std::vector<uint64_t> Taken(const std::vector<ChosenRows>& parts) {
  size_t rows = 0;
  for (const auto& [examples, chosen, count] : parts) {
    for (size_t at = 0; at < count; ++at) Extracted::Require(static_cast<uint64_t>(chosen[at]) < examples.rows);
    rows += count;
  }
  const Extracted& first = parts.at(0).examples;
  ExtractedWriter writer(rows);
  writer.words().reserve((rows + 4) * (first.columns.size() + 1));
  for (size_t number = 0; number < first.columns.size(); ++number) {
    const ExtractedColumn& like = first.columns[number];
    Extracted::Require(like.value_bytes == 1 || like.value_bytes == sizeof(uint64_t));
    const auto each_row = [&](auto visit) {  // with its column, and the range of its items
      for (const auto& [examples, chosen, count] : parts) {
        if (!count) continue;
        const size_t width = like.ragged ? 0 : examples.columns.at(number).items / examples.rows;
        const ExtractedColumn& column = examples.Column(number, width, like.value_bytes);
        column.WithCodes([&, chosen = chosen, count = count](auto code_of) {
          for (const int64_t* row = chosen; row < chosen + count; ++row) {
            width ? visit(column, code_of, *row * width, (*row + 1) * width) : visit(column, code_of, column.offsets[*row], column.offsets[*row + 1]);
          }
        });
      }
    };
    size_t items = 0;
    std::vector<uint32_t> offsets(like.ragged, 0);
    each_row([&](const auto&, auto, size_t start, size_t stop) {
      items += stop - start;
      if (like.ragged) offsets.push_back(items);
    });
    Extracted::Require(items <= UINT32_MAX);
    const auto copy = [&](auto* out) {
      each_row([&](const ExtractedColumn& column, auto code_of, size_t start, size_t stop) {
        for (size_t at = start; at < stop; ++at) *out++ = static_cast<const std::decay_t<decltype(*out)>*>(column.value_data)[code_of(at)];
      });
    };
    void* values = writer.AddUncoded(items, like.value_bytes, offsets);
    like.value_bytes == 1 ? copy(static_cast<char*>(values)) : copy(static_cast<uint64_t*>(values));
  }
  return std::move(writer.words());
}

}  // namespace slotgraph
