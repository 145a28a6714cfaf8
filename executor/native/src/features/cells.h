// Raw cells in the one form that the feature plan reads, whatever held them: text, Arrow or Python.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/numbering.h"

namespace slotgraph {

// How a column's values were written in training. In the order of executor/data/features/spec.py's Notation.
enum class Notation { kNone, kBoolean, kLocalTime, kOffsetTime };

struct Cell {
  enum Kind : uint8_t { kText, kInteger, kWholeFloat, kFloat32, kFloat64 };

  Kind kind = kText;
  bool negative = false;  // with `magnitude`, the value of an integer or a whole float
  std::string_view text = {};
  uint64_t magnitude = 0;
  double real = 0;

  bool is_whole() const { return kind == kInteger || kind == kWholeFloat; }
  bool may_be_rounded() const { return std::abs(real) >= (kind == kFloat32 ? 0x1p24 : 0x1p53); }
};

// A column of cells, as one 64-bit word each. Short text and small integers are held in the word itself, so equal cells
// are found without parsing them, and each is then parsed once. A missing cell is empty text.
class Cells {
 public:
  static constexpr size_t kWordBytes = sizeof(uint64_t);

  std::vector<uint64_t> words;
  std::vector<uint32_t> offsets;  // for a column of lists, where each row's cells start; otherwise empty
  bool has_numbers = false;       // whether it holds numbers, which unlike text are never split

  bool is_list() const { return !offsets.empty(); }
  size_t rows() const { return is_list() ? offsets.size() - 1 : words.size(); }
  size_t Start(size_t row) const { return is_list() ? offsets[row] : row; }
  bool has_long_cells() const { return !long_cells_.empty(); }

  // Returns the word for some text, which must outlive the column.
  uint64_t Word(std::string_view text) {
    if (text.size() > kWordBytes) return Long({Cell::kText, false, text});
    uint64_t word = 0;
    for (size_t at = 0; at < text.size(); ++at) word |= uint64_t{static_cast<uint8_t>(text[at])} << 8 * at;
    return Checked(word, text);
  }

  // Returns the word for some text, of which the column keeps a copy.
  uint64_t KeptWord(std::string_view text) {
    const bool fits = text.size() < kWordBytes && (text.empty() || text.back());
    return Word(fits ? text : *kept_.emplace_back(std::make_shared<std::string>(text)));
  }

  // A faster Word, for text from whose start kWordBytes can be read.
  [[gnu::always_inline]] uint64_t PaddedWord(std::string_view text) {
    if (text.size() > kWordBytes) return Long({Cell::kText, false, text});
    uint64_t word;
    std::memcpy(&word, text.data(), kWordBytes);
    return Checked(word & kFirstBytes[text.size()], text);
  }

  // Returns the word for a number. A whole float is held as an integer, if its type holds every integer up to it.
  template <typename Number, typename = std::enable_if_t<std::is_arithmetic_v<Number>>>
  uint64_t Word(Number number) {
    if constexpr (std::is_floating_point_v<Number>) {
      constexpr bool kSingle = sizeof(Number) == sizeof(float);
      const bool exact = std::abs(number) < (kSingle ? 0x1p24 : 0x1p53) && !(number == 0 && std::signbit(number));
      if (exact && number == static_cast<int64_t>(number)) return Word(static_cast<int64_t>(number)) | kWasFloat;
      return number != number ? 0 : Long({kSingle ? Cell::kFloat32 : Cell::kFloat64, false, {}, 0, number});
    } else {
      const uint64_t bits = number, magnitude = number < 0 ? -bits : bits;
      if (magnitude >= kWasFloat) return Long({Cell::kInteger, number < 0, {}, magnitude});
      return kIntegers | (number < 0 ? kSign : 0) | magnitude;
    }
  }

  // Decodes a word. Short text points into the word, which must therefore stay where it is.
  Cell Read(const uint64_t& word) const {
    if (word >= kLong) return long_cells_[word - kLong];
    if (word >= kIntegers) {
      return {word & kWasFloat ? Cell::kWholeFloat : Cell::kInteger, (word & kSign) != 0, {}, word & (kWasFloat - 1)};
    }
    return {Cell::kText, false, {reinterpret_cast<const char*>(&word), word ? (71u - __builtin_clzll(word)) / 8 : 0}};
  }

  // Returns the word that stands for the same cell in another column.
  uint64_t CopyTo(Cells& other, uint64_t word) const { return word >= kLong ? other.Long(Read(word)) : word; }

 private:
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  // These top bytes tag integers and long cells. No UTF-8 text contains them.
  static constexpr uint64_t kIntegers = uint64_t{0xfe} << 56, kLong = uint64_t{0xff} << 56;
  static constexpr uint64_t kSign = uint64_t{1} << 55, kWasFloat = uint64_t{1} << 54;
  static constexpr uint64_t kFirstBytes[] = {0, 0xff, 0xffff, 0xffffff, 0xffffffff, 0xffffffffff,
                                             0xffffffffffff, 0xffffffffffffff, 0xffffffffffffffff};

  // Returns the word if it can stand for the text, or else a long cell. A word's text ends at its last nonzero byte.
  [[gnu::always_inline]] uint64_t Checked(uint64_t word, std::string_view text) {
    const uint64_t least = (kFirstBytes[text.size()] >> 8) + !text.empty();
    return word >= least && word < kIntegers ? word : Long({Cell::kText, false, text});
  }

  [[gnu::noinline]] uint64_t Long(const Cell& cell) {
    long_cells_.push_back(cell);
    return kLong + long_cells_.size() - 1;
  }

  std::vector<Cell> long_cells_;
  std::vector<std::shared_ptr<std::string>> kept_;
};

// Dictionary-encoded words: the distinct values in the order of first appearance, and each word's index among them.
struct Coded {
  std::vector<uint64_t> values;
  std::vector<uint32_t> codes;

  Coded() = default;

  explicit Coded(const std::vector<uint64_t>& words) { Assign(words); }

  void Assign(const std::vector<uint64_t>& words) {
    values.resize(words.size() + 1), codes.resize(words.size());
    if (words.size() == 1) return values[0] = words[0], codes[0] = 0, values.pop_back();
    values.resize(NumberInOrder(words.data(), words.size(), values.data(), codes.data()));
  }

  uint64_t operator[](size_t at) const { return values[codes[at]]; }
};

}  // namespace slotgraph
