// Reads one cell as a key, a number or a time. A function returns false to leave the cell to its reference, in
// executor/data/features/plan/cells.py and labels.py.
#pragma once

#include <charconv>
#include <cmath>
#include <string>

#include "features/cells.h"
#include "features/extracted.h"
#include "text/text_tokens.h"
#include "text/times.h"

namespace slotgraph {

// Returns whether UTF-8 text has only characters that composing accents and tidying spaces never change.
inline bool IsPlainText(std::string_view text) {
  static constexpr uint32_t kRanges[][2] = {
      {0x80, 0x9f},     {0xa1, 0x2ff},    {0x388, 0x482},   {0x48a, 0x52f},   {0x5d0, 0x5ea},     {0x620, 0x64a},
      {0xe01, 0xe37},   {0x1e00, 0x1eff}, {0x2010, 0x2027}, {0x20a0, 0x20bf}, {0x3000, 0x3029},   {0x3041, 0x3096},
      {0x30a0, 0x30ff}, {0x3400, 0x9fff}, {0xac00, 0xd7a3}, {0xff01, 0xffee}, {0x1f300, 0x1faff}};
  uint8_t bits = 0;
  for (const char c : text) bits |= c;
  for (size_t at = 0; bits >= 0x80 && at < text.size();) {
    const uint8_t lead = text[at++];
    if (lead < 0x80) continue;
    size_t more = lead >= 0xf0 ? 3 : lead >= 0xe0 ? 2 : 1;
    uint32_t point = lead & (0x3f >> more);
    for (; more && at < text.size(); --more) point = point << 6 | (text[at++] & 0x3f);
    const auto holds = [=](const uint32_t* range) { return range[0] <= point && point <= range[1]; };
    if (std::none_of(std::begin(kRanges), std::end(kRanges), holds)) return false;
  }
  return true;
}

class CellReader {
 public:
  explicit CellReader(int version) : version_(version) {}

  // These describe the column that is being read.
  bool decimal_comma = false, null_words = true;
  Notation notation = Notation::kNone;

  // Reads a key. A number has the key of its text. With `by_value`, and before version 3, all its spellings share it.
  bool Key(const Cell& cell, bool by_value, bool only_ids, uint64_t* key) {
    if (cell.is_whole() && !cell.negative) return *key = cell.magnitude, true;
    if (std::abs(cell.real) >= (cell.kind == Cell::kFloat32 ? 0x1p24 : 0x1p53)) return false;  // it may be rounded
    std::string_view text = TextOf(cell);
    if (version_ > 1 && !IsPlainText(text)) return false;
    if (version_ > 1 && text.size() >= 10 && SpellTime(Trim(text), &spelt_)) text = spelt_;
    by_value |= version_ < 3 || (null_words && IsMissingCell(text));
    by_value |= notation == Notation::kBoolean && (IsWord(Trim(text), "true") || IsWord(Trim(text), "false"));
    const Status status = by_value ? CellKey(text, key) : WrittenKey(text, key);
    if (status == kMissing) *key = kMissingKey;
    return status != kOther || !only_ids;
  }

  // Reads a number. A missing value gives NaN.
  bool Number(const Cell& cell, double* number) {
    if (cell.kind == Cell::kText) {
      const Status status = CellNumber(TextOf(cell), number);
      if (status == kMissing) *number = NAN;
      return status != kOther;
    }
    const double magnitude = static_cast<double>(cell.magnitude);
    *number = !cell.is_whole() ? cell.real : cell.negative ? -magnitude : magnitude;
    return std::abs(*number) < kFloat32Overflow;
  }

  // Reads a numeric feature. Unlike Number, it accepts infinities, and dashes or words that mean a missing value.
  bool Amount(const Cell& cell, double* number) {
    if (version_ == 1) return Number(cell, number) && (*number = static_cast<float>(*number), true);
    if (std::isinf(cell.real)) return *number = cell.real, true;
    // A float32 stands for the shortest decimal that gives it.
    if (cell.kind == Cell::kFloat32 ? ReadReal(TextOf(cell), number) : Number(cell, number)) return true;
    const std::string_view text = Trim(cell.text), word = text.substr(!text.empty() && (text[0] == '-' || text[0] == '+'));
    for (const std::string_view absent : {"-", "--", "?", "unknown", "missing", "undefined", "none", "null", "nil", "na", "n/a", "nan"}) {
      if (IsWord(text, absent)) return *number = NAN, true;
    }
    if (!IsWord(word, "inf") && !IsWord(word, "infinity")) return false;
    return *number = text[0] == '-' ? -INFINITY : INFINITY, true;
  }

  // Reads a time. A missing value leaves the moment's seconds NaN.
  bool Time(const Cell& cell, std::string_view format, Moment* moment) {
    if (cell.kind == Cell::kFloat32) return false;
    const std::string_view text = Trim(TextOf(cell));
    if (IsMissingCell(text)) return true;
    if (!ReadTime(text, format, moment)) return false;
    if (std::abs(cell.real) >= 0x1p53) moment->nanoseconds.reset();  // its last digits depend on who prints it
    return true;
  }

  // Normalises a label to lower case, with yes as 1 and no as 0. The result is valid until the next call.
  bool PlainLabel(const Cell& cell, Cell* plain) {
    double number;
    *plain = cell;
    if (version_ == 1 || cell.kind != Cell::kText || CellNumber(cell.text, &number) != kOther) return true;
    label_ = Trim(cell.text);
    for (char& c : label_) {
      if (c & 0x80) return false;
      c |= static_cast<uint8_t>(c - 'A') < 26 ? 32 : 0;
    }
    plain->text = label_ == "yes" || label_ == "y" ? "1" : label_ == "no" || label_ == "n" ? "0" : std::string_view(label_);
    return true;
  }

 private:
  // Returns the cell as text, with any decimal comma as a point. A fraction is spelt as Python prints it.
  std::string_view TextOf(const Cell& cell) {
    std::string_view text = cell.text;
    if (cell.kind != Cell::kText) {
      char* const end = digits_ + sizeof digits_;
      digits_[0] = '-';
      const char* last = cell.is_whole()               ? std::to_chars(digits_ + cell.negative, end, cell.magnitude).ptr
                         : cell.kind == Cell::kFloat32 ? Print(static_cast<float>(cell.real))
                                                       : Print(cell.real);
      text = !cell.is_whole() && cell.real == 0 ? "-0.0" : std::string_view(digits_, last - digits_);
    }
    return decimal_comma && WithDecimalPoint(text, &pointed_) ? pointed_ : text;
  }

  template <typename Real>
  const char* Print(Real number) {
    char* const end = digits_ + sizeof digits_;
    const bool is_large = number == std::trunc(number);  // as smaller whole numbers are held as integers
    if (is_large && version_ < 3) return std::to_chars(digits_, end, number).ptr;  // perhaps with all its digits
    const bool is_fixed = !is_large && std::abs(number) >= static_cast<Real>(1e-4);
    return std::to_chars(digits_, end, number, is_fixed ? std::chars_format::fixed : std::chars_format::scientific).ptr;
  }

  const int version_;
  char digits_[40];
  std::string pointed_, spelt_, label_;
};

}  // namespace slotgraph
