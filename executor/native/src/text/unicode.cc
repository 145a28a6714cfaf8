// Unicode's normal forms and case mappings, on the tables that unicode_tables.py writes.
#include "text/unicode.h"

#include <algorithm>
#include <tuple>

namespace slotgraph {
namespace {

struct Character {
  uint8_t combining_class;
  bool is_stable;  // NFC leaves it alone, whatever comes before it
  bool is_in_words, is_mark;
  uint32_t canonical, compatible, lower, folded;  // where in kTexts each form starts, after its length; 0 for itself
};

struct Composition {
  char32_t first, second, both;
};

#include "unicode_tables.inc"

constexpr char32_t kInvalid = 0xfffd;

const Character& Of(char32_t point) { return kCharacters[kRecordNumbers[kBlocks[point / 128]][point % 128]]; }

// Takes one character off the text. An invalid byte clears `is_valid`.
char32_t Next(std::string_view& text, bool* is_valid) {
  const uint8_t lead = text[0];
  const size_t more = lead < 0x80 ? 0 : lead >= 0xf0 ? 3 : lead >= 0xe0 ? 2 : 1;
  char32_t point = more ? lead & (0x3f >> more) : lead;
  bool fits = more < text.size() && (!more || (lead >= 0xc2 && lead <= 0xf4));
  for (size_t at = 1; fits && at <= more; ++at) fits = (text[at] & 0xc0) == 0x80, point = point << 6 | (text[at] & 0x3f);
  constexpr char32_t kLeast[] = {0, 0x80, 0x800, 0x10000};
  fits = fits && point >= kLeast[more] && point <= 0x10ffff && (point < 0xd800 || point > 0xdfff);
  text.remove_prefix(fits ? more + 1 : 1);
  *is_valid &= fits;
  return fits ? point : kInvalid;
}

std::u32string Decoded(std::string_view text) {
  std::u32string points;
  for (bool is_valid = true; !text.empty();) points += Next(text, &is_valid);
  return points;
}

void Append(char32_t point, std::string* text) {
  const int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
  *text += static_cast<char>(more ? (0xff80 >> more) | point >> 6 * more : point);
  for (int at = more - 1; at >= 0; --at) *text += static_cast<char>(0x80 | (point >> 6 * at & 0x3f));
}

std::string Encoded(std::u32string_view points) {
  std::string text;
  for (const char32_t point : points) Append(point, &text);
  return text;
}

std::u32string Mapped(std::u32string_view points, uint32_t Character::*form) {
  std::u32string mapped;
  for (const char32_t point : points) {
    const uint32_t start = Of(point).*form;
    start ? mapped.append(kTexts + start, kTexts[start - 1]) : mapped += point;
  }
  return mapped;
}

std::u32string Decomposed(std::u32string_view points, uint32_t Character::*form) {
  std::u32string parts = Mapped(points, form);
  const auto is_starter = [](char32_t point) { return !Of(point).combining_class; };
  for (auto first = parts.begin(); (first = std::find_if_not(first, parts.end(), is_starter)) != parts.end();) {
    const auto last = std::find_if(first, parts.end(), is_starter);
    std::stable_sort(first, last, [](char32_t a, char32_t b) { return Of(a).combining_class < Of(b).combining_class; });
    first = last;
  }
  return parts;
}

std::u32string Recomposed(std::u32string_view points, uint32_t Character::*form) {
  std::u32string whole;
  size_t starter = whole.npos;
  for (const char32_t point : Decomposed(points, form)) {
    const uint8_t rank = Of(point).combining_class;
    if (starter != whole.npos && (starter + 1 == whole.size() || Of(whole.back()).combining_class < rank)) {
      const auto before = [](const Composition& a, const Composition& b) { return std::tie(a.first, a.second) < std::tie(b.first, b.second); };
      const auto [found, end] = std::equal_range(std::begin(kCompositions), std::end(kCompositions), Composition{whole[starter], point, 0}, before);
      if (found != end) {
        whole[starter] = found->both;
        continue;
      }
    }
    if (!rank) starter = whole.size();
    whole += point;
  }
  return whole;
}

bool IsNoBreakSpace(char32_t point) { return point == 0xa0 || point == 0x2007 || point == 0x202f; }
bool IsZeroWidth(char32_t point) { return point == 0xfeff || point == 0x200b; }

// Returns whether the character's script is Han, Hiragana, Katakana or Thai. It has been decomposed.
bool IsUnspaced(char32_t point) {
  static constexpr char32_t kRanges[][2] = {
      {0xe01, 0xe3a},     {0xe40, 0xe5b},     {0x2e80, 0x2fd5},   {0x3005, 0x3005},   {0x3007, 0x3007},   {0x3021, 0x3029},
      {0x3038, 0x303b},   {0x3041, 0x3096},   {0x309d, 0x309f},   {0x30a1, 0x30fa},   {0x30fd, 0x30ff},   {0x31f0, 0x31ff},
      {0x3400, 0x4dbf},   {0x4e00, 0x9fff},   {0xf900, 0xfad9},   {0x16fe2, 0x16fe3}, {0x16ff0, 0x16ff1}, {0x1aff0, 0x1b167},
      {0x20000, 0x323af}};
  return point >= kRanges[0][0] && std::any_of(std::begin(kRanges), std::end(kRanges), [=](auto range) { return range[0] <= point && point <= range[1]; });
}

}  // namespace

bool IsUtf8(std::string_view text) {
  bool is_valid = true;
  while (is_valid && !text.empty()) Next(text, &is_valid);
  return is_valid;
}

std::string AsUtf8(std::string_view text) { return Encoded(Decoded(text)); }

std::string_view Composed(std::string_view text, std::string* room) {
  bool is_plain = true;
  for (std::string_view rest = text; is_plain && !rest.empty();) {
    const char32_t point = Next(rest, &is_plain);
    is_plain &= Of(point).is_stable && !IsNoBreakSpace(point) && !IsZeroWidth(point);
  }
  if (is_plain) return text;
  std::u32string points = Decoded(text);
  points.erase(std::remove_if(points.begin(), points.end(), IsZeroWidth), points.end());
  std::replace_if(points.begin(), points.end(), IsNoBreakSpace, U' ');
  return *room = Encoded(Recomposed(points, &Character::canonical));
}

std::string Compatible(std::string_view text) { return Encoded(Recomposed(Decoded(text), &Character::compatible)); }

std::string Lowered(std::string_view text) {
  std::u32string points = Decoded(text);
  const auto has_case = [&](size_t at) { return at < points.size() && (Of(points[at]).lower || (points[at] >= U'ά' && points[at] <= U'ώ')); };
  for (size_t at = 1; at < points.size(); ++at) {
    if (points[at] == U'Σ' && has_case(at - 1) && !has_case(at + 1)) points[at] = U'ς';
  }
  return Encoded(Mapped(points, &Character::lower));
}

std::string PlainName(std::string_view name) {
  const auto is_gap = [](char32_t c) {
    return c == '_' || c == ' ' || (c >= '\t' && c <= '\r') || c == 0x85 || c == 0x3000 || (c >= 0x2000 && c <= 0x200a) || IsNoBreakSpace(c);
  };
  std::u32string points = Decoded(name);
  if (!IsAscii(name)) points = Recomposed(points, &Character::canonical);
  std::string plain;
  bool after_gap = false;
  for (const char32_t point : Mapped(points, &Character::folded)) {
    if (!is_gap(point)) plain.append(after_gap && !plain.empty(), '_'), Append(point, &plain);
    after_gap = is_gap(point);
  }
  return plain;
}

void AppendWords(std::string_view text, std::string* words) {
  if (IsAscii(text)) {
    const auto lowered = [](char c) -> char { return c >= '0' && c <= '9' ? c : static_cast<uint8_t>((c | 32) - 'a') < 26 ? c | 32 : ' '; };
    words->append(text);
    return void(std::transform(words->end() - text.size(), words->end(), words->end() - text.size(), lowered));
  }
  bool stands_alone = false;
  for (const char32_t point : Mapped(Decomposed(Decoded(text), &Character::compatible), &Character::lower)) {
    if (!(stands_alone && Of(point).is_mark)) {
      words->append(stands_alone || IsUnspaced(point), ' ');
      stands_alone = IsUnspaced(point);
    }
    Append(Of(point).is_in_words ? point : ' ', words);
  }
}

}  // namespace slotgraph
