// Parses single tokens of text as numbers, and hashes them into keys.
#include "text/text_tokens.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string>

#include "base/mix.h"

namespace slotgraph {
namespace {

constexpr size_t kMaxExponentDigits = 4;

struct Decimal {
  bool negative = false, has_point = false, has_exponent = false, signed_exponent = false;
  std::string_view whole, fraction;
  int64_t exponent = 0;
};

bool Skip(std::string_view& text, char c) {
  if (text.empty() || text[0] != c) return false;
  text.remove_prefix(1);
  return true;
}

std::string_view SkipDigits(std::string_view& text) {
  size_t count = 0;
  while (count < text.size() && IsDigit(text[count])) ++count;
  std::string_view digits = text.substr(0, count);
  text.remove_prefix(count);
  return digits;
}

bool AppendDigits(std::string_view digits, uint64_t* value) {
  for (char c : digits) {
    if (__builtin_mul_overflow(*value, 10, value) || __builtin_add_overflow(*value, c - '0', value)) {
      return false;
    }
  }
  return true;
}

bool Scan(std::string_view text, Decimal* number) {
  number->negative = Skip(text, '-');
  if (!number->negative) Skip(text, '+');
  number->whole = SkipDigits(text);
  number->has_point = Skip(text, '.');
  number->fraction = SkipDigits(text);
  if (number->whole.empty() && number->fraction.empty()) return false;
  number->has_exponent = Skip(text, 'e') || Skip(text, 'E');
  if (number->has_exponent) {
    bool down = Skip(text, '-');
    number->signed_exponent = down || Skip(text, '+');
    std::string_view digits = SkipDigits(text);
    if (digits.empty() || digits.size() > kMaxExponentDigits) return false;
    for (char c : digits) number->exponent = 10 * number->exponent + (down ? '0' - c : c - '0');
  }
  return text.empty();
}

bool ReadTruth(std::string_view text, uint64_t* value) {
  *value = IsWord(text, "true");
  return *value || IsWord(text, "false");
}

bool IsMissing(std::string_view text) {
  if (text.size() > 4) return false;
  for (std::string_view word :
       {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N"}) {
    if (text == word) return true;
  }
  return false;
}

// Returns true only if one of the first bytes is a letter other than an exponent's e. The text must have at least four.
bool HasLetter(std::string_view text) {
  constexpr uint64_t kOnes = 0x0101010101010101;
  uint64_t bytes = 0;
  text.size() >= 8 ? std::memcpy(&bytes, text.data(), 8) : std::memcpy(&bytes, text.data(), 4);
  const uint64_t unlike_e = ((bytes & 0x1f * kOnes) ^ ('e' & 0x1f) * kOnes) + 0x3f * kOnes;
  return bytes & unlike_e & 0x40 * kOnes;
}

double Magnitude(const Decimal& number) {
  static constexpr double kPowers[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                       1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
  int64_t exponent = number.exponent - static_cast<int64_t>(number.fraction.size());
  uint64_t digits = 0;
  // One operation on two exact doubles is correctly rounded.
  if (AppendDigits(number.whole, &digits) && AppendDigits(number.fraction, &digits) &&
      digits <= uint64_t{1} << 53 && std::abs(exponent) <= 22) {
    return exponent < 0 ? digits / kPowers[-exponent] : digits * kPowers[exponent];
  }
  // The text is written without a point, so that the locale cannot affect it.
  std::string text = std::string(number.whole).append(number.fraction) + 'e' + std::to_string(exponent);
  return std::strtod(text.c_str(), nullptr);
}

Status DecimalKey(const Decimal& number, uint64_t* key) {
  *key = 0;
  if (!number.negative && !number.has_point && !number.has_exponent && AppendDigits(number.whole, key)) {
    return kNumber;
  }
  *key = 0;
  std::string digits = std::string(number.whole).append(number.fraction);
  size_t first = digits.find_first_not_of('0'), end = digits.find_last_not_of('0') + 1;
  if (first == std::string::npos) return kNumber;
  int64_t exponent = number.exponent - static_cast<int64_t>(number.fraction.size()) +
                     static_cast<int64_t>(digits.size() - end);
  digits = digits.substr(first, end - first);
  if (!number.negative && exponent >= 0 && exponent < 20 &&
      AppendDigits(digits + std::string(exponent, '0'), key)) {
    return kNumber;
  }
  *key = HashText((number.negative ? "-" : "") + digits + (exponent < 0 ? "e" : "e+") + std::to_string(exponent));
  return kOther;
}

}  // namespace

bool IsWord(std::string_view text, std::string_view lower) {
  return std::equal(text.begin(), text.end(), lower.begin(), lower.end(),
                    [](char a, char b) { return (a >= 'A' && a <= 'Z' ? a + 32 : a) == b; });
}

std::string_view Trim(std::string_view text) {
  while (!text.empty() && IsSpace(text.front())) text.remove_prefix(1);
  while (!text.empty() && IsSpace(text.back())) text.remove_suffix(1);
  return text;
}

bool ReadWhole(std::string_view token, uint64_t* magnitude, bool* negative) {
  Decimal number;
  *negative = false;
  if (!Scan(token, &number)) return ReadTruth(token, magnitude);
  *magnitude = 0;
  if (number.has_exponent || number.whole.empty() || !AppendDigits(number.whole, magnitude)) return false;
  *negative = number.negative && *magnitude != 0;
  return number.fraction.find_first_not_of('0') == std::string_view::npos;
}

bool ReadReal(std::string_view token, double* value) {
  Decimal number;
  if (!Scan(token, &number)) {
    uint64_t truth;
    bool known = ReadTruth(token, &truth);
    *value = static_cast<double>(truth);
    return known;
  }
  double magnitude = Magnitude(number);
  *value = number.negative ? -magnitude : magnitude;
  return magnitude < kFloat32Overflow;
}

uint64_t HashText(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (unsigned char c : text) hash = (hash ^ c) * 0x100000001b3;
  return Mix(hash);
}

bool WithDecimalPoint(std::string_view cell, std::string* pointed) {
  constexpr std::string_view kSpaces = " \t\n\f\r";
  std::string_view rest = cell.substr(std::min(cell.find_first_not_of(kSpaces), cell.size()));
  if (!Skip(rest, '-')) Skip(rest, '+');
  const std::string_view leading = SkipDigits(rest);
  bool grouped = false;
  for (; Skip(rest, '.'); grouped = true) {
    if (leading.empty() || leading.size() > 3 || leading[0] == '0' || SkipDigits(rest).size() != 3) return false;
  }
  if (Skip(rest, ',') ? SkipDigits(rest).empty() : !grouped) return false;
  if (Skip(rest, 'e') || Skip(rest, 'E')) {
    if (!Skip(rest, '-')) Skip(rest, '+');
    if (SkipDigits(rest).empty()) return false;
  }
  if (rest.find_first_not_of(kSpaces) != rest.npos) return false;
  pointed->clear();
  for (const char c : cell) pointed->append(c != '.', c == ',' ? '.' : c);
  return true;
}

bool IsMissingCell(std::string_view cell) { return IsMissing(Trim(cell)); }

Status CellNumber(std::string_view cell, double* value) {
  cell = Trim(cell);
  if (ReadReal(cell, value)) return kNumber;
  *value = 0;
  return IsMissing(cell) ? kMissing : kOther;
}

Status CellKey(std::string_view cell, uint64_t* key) {
  cell = Trim(cell);
  // Most keys are long words, which can be neither numbers, nor true or false, nor missing.
  if (cell.size() > 5 && HasLetter(cell)) return *key = HashText(cell), kOther;
  Decimal number;
  // A bare exponent, as in 12e34, is far more often part of a hexadecimal id.
  if (Scan(cell, &number) && (!number.has_exponent || number.has_point || number.signed_exponent)) {
    return DecimalKey(number, key);
  }
  if (ReadTruth(cell, key)) return kNumber;
  if (IsMissing(cell)) return kMissing;
  *key = HashText(cell);
  return kOther;
}

Status WrittenKey(std::string_view cell, uint64_t* key) {
  cell = Trim(cell);
  *key = 0;
  if (cell.size() > 5 && HasLetter(cell)) return *key = HashText(cell), kOther;
  if (cell.empty()) return kMissing;
  if (cell == "-0.0") return kNumber;
  std::string_view rest = cell;
  const bool negative = Skip(rest, '-');
  const std::string_view digits = SkipDigits(rest);
  if (!digits.empty() && (digits[0] != '0' || digits.size() == 1) && (rest.empty() || rest == ".0")) {
    if (!negative && AppendDigits(digits, key)) return kNumber;
    cell.remove_suffix(rest.size());
  }
  *key = HashText(cell);
  return kOther;
}

}  // namespace slotgraph
