// Reads one cell as a key, a number or a time. A function returns false for a cell that is refused. Reference:
// executor/data/features/plan/cells.py and labels.py.
#pragma once

#include <charconv>
#include <cmath>
#include <string>

#include "features/cells.h"
#include "features/extracted.h"
#include "text/text_tokens.h"
#include "text/times.h"
#include "text/unicode.h"

namespace slotgraph {

class CellReader {
 public:
  explicit CellReader(int version) : version_(version) {}

  // These describe the column that is being read.
  bool decimal_comma = false, null_words = true;
  Notation notation = Notation::kNone;

  // Reads a key. A number has the key of its text. With `by_value`, and before version 3, all its spellings share it.
  bool Key(const Cell& cell, bool by_value, bool only_ids, uint64_t* key) { return !cell.may_be_rounded() && AnyKey(cell, by_value, only_ids, key); }

  // As Key, but also for a float that may have been rounded.
  bool AnyKey(const Cell& cell, bool by_value, bool only_ids, uint64_t* key) {
    if (cell.is_whole() && !cell.negative) return *key = cell.magnitude, true;
    std::string_view text = TextOf(cell);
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
      Status status = CellNumber(TextOf(cell), number);
      if (status == kOther) status = CellNumber(Ungrouped(cell), number);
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
    const std::string_view text = Trim(Spelt(cell)), word = text.substr(!text.empty() && (text[0] == '-' || text[0] == '+'));
    for (const std::string_view absent : {"-", "--", "–", "—", "?", "unknown", "missing", "undefined", "none", "null", "nil", "na", "n/a", "nan"}) {
      if (IsWord(text, absent)) return *number = NAN, true;
    }
    if (!IsWord(word, "inf") && !IsWord(word, "infinity")) return false;
    return *number = text[0] == '-' ? -INFINITY : INFINITY, true;
  }

  // Reads a time. A missing value leaves the moment's seconds NaN.
  bool Time(const Cell& cell, std::string_view format, Moment* moment) {
    const std::string_view text = Trim(TextOf(cell));
    return IsMissingCell(text) || ReadTime(text, format, moment);
  }

  // Normalises a label to lower case, with yes as 1 and no as 0. The result is valid until the next call.
  Cell PlainLabel(const Cell& cell) {
    double number;
    if (version_ == 1 || cell.kind != Cell::kText || CellNumber(Spelt(cell), &number) != kOther) return cell;
    label_ = Lowered(Trim(Spelt(cell)));
    return {Cell::kText, false, label_ == "yes" || label_ == "y" ? "1" : label_ == "no" || label_ == "n" ? "0" : std::string_view(label_)};
  }

  // Returns the cell as it was written. A fraction is spelt as Python prints it.
  std::string_view AsWritten(const Cell& cell) {
    if (cell.kind == Cell::kText) return cell.text;
    if (!cell.is_whole() && cell.real == 0) return version_ > 2 ? "-0.0" : "-0";
    digits_[0] = '-';
    const char* last = cell.is_whole()               ? std::to_chars(digits_ + cell.negative, std::end(digits_), cell.magnitude).ptr
                       : cell.kind == Cell::kFloat32 ? Print(static_cast<float>(cell.real))
                                                     : Print(cell.real);
    return {digits_, static_cast<size_t>(last - digits_)};
  }

  // Returns the cell as text. From version 2, accents are composed and unusual spaces made plain.
  std::string_view Spelt(const Cell& cell) {
    const std::string_view text = AsWritten(cell);
    return version_ == 1 || IsAscii(text) ? text : Composed(text, &composed_);
  }

 private:
  std::string_view WithPoint(std::string_view text) { return decimal_comma && WithDecimalPoint(text, &pointed_) ? pointed_ : text; }
  std::string_view TextOf(const Cell& cell) { return WithPoint(Spelt(cell)); }

  // Returns a number without its thousands separators, as in 1,234.5, where that is unambiguous.
  std::string_view Ungrouped(const Cell& cell) {
    constexpr std::string_view kMinus = "−", kSpaces = " \t\n\f\r";
    std::string& text = ungrouped_ = IsAscii(cell.text) ? std::string(cell.text) : Compatible(Spelt(cell));
    if (const size_t at = text.find(kMinus); at != text.npos) text.replace(at, kMinus.size(), "-");
    const auto is_mark = [&](char c) { return c == ' ' || c == '\'' || (c == ',' && !decimal_comma); };
    const auto digits_at = [&](size_t at) { return std::min(text.find_first_not_of("0123456789", at), text.size()) - at; };
    size_t at = std::min(text.find_first_not_of(kSpaces), text.size()), groups = 0;
    at += text[at] == '-' || text[at] == '+';
    if (text[at] == '0' || digits_at(at) - 1 > 2) return WithPoint(text);
    for (at += digits_at(at); is_mark(text[at]) && digits_at(at + 1) == 3; at += 4) ++groups;
    const bool has_fraction = text[at] == (decimal_comma ? ',' : '.') && digits_at(at + 1);
    if (has_fraction) at += 1 + digits_at(at + 1);
    if (groups && (has_fraction || decimal_comma) && text.find_first_not_of(kSpaces, at) == text.npos) {
      text.erase(std::remove_if(text.begin(), text.end(), is_mark), text.end());
    }
    return WithPoint(text);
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
  std::string composed_, ungrouped_, pointed_, spelt_, label_;
};

}  // namespace slotgraph
