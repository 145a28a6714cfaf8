// The parsers of MultiSlot text and of tagged formats, such as libsvm, libffm and Vowpal Wabbit.
#include "text/text_lines.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "features/records.h"
#include "text/digits.h"
#include "text/text_tokens.h"
#include "text/vowpal_wabbit.h"

namespace slotgraph {
namespace {

constexpr size_t kNone = std::string_view::npos;
constexpr uint64_t kHuge = uint64_t{1} << 63;

class Tokens {
 public:
  // The line ends at a character that is not a digit, or else at `readable`, the end of the whole text.
  Tokens(std::string_view line, const char* readable)
      : at_(line.data()), end_(at_ + line.size()), readable_(readable) {
    SkipSpaces();
  }

  bool done() const { return at_ == end_; }

  [[gnu::always_inline]] std::string_view Next() {
    const char* start = at_;
    while (at_ != end_ && !IsSpace(*at_)) ++at_;
    std::string_view token(start, at_ - start);
    SkipSpaces();
    return token;
  }

  // Takes the next token if it is bare digits, as nearly all are. It may decline any, leaving it to Next.
  [[gnu::always_inline]] bool NextQuickly(uint64_t* value) {
    if (readable_ - at_ < kDigitsLookAhead) return false;
    size_t length = ReadDigits(at_, value);
    return length != 0 && Pass(length);
  }

  [[gnu::always_inline]] size_t NextLongIds(size_t count, uint8_t* out, uint64_t& bits) {
    if (readable_ - at_ < kDigitsLookAhead) return 0;
    return ReadLongIds(at_, readable_ - kDigitsLookAhead, count, out, bits);
  }

  // Takes a count of 1 and its value, if they come next. Otherwise it takes nothing.
  [[gnu::always_inline]] bool NextSingle(uint64_t* value) {
    if (readable_ - at_ < 2 + kDigitsLookAhead || std::memcmp(at_, "1 ", 2) != 0) return false;
    size_t length = ReadDigits(at_ + 2, value);
    return length != 0 && Pass(2 + length);
  }

  [[gnu::always_inline]] bool NextCount(uint64_t* count) {
    if (NextQuickly(count)) return true;
    std::string_view token = Next();
    uint64_t value;
    bool negative,
        good = std::all_of(token.begin(), token.end(), IsDigit) && ReadWhole(token, &value, &negative);
    if (good) *count = value;
    return good;
  }

 private:
  // Moves past the token if it ends after `length` characters. The text must go on for at least two more.
  [[gnu::always_inline]] bool Pass(size_t length) {
    const char* after = at_ + length;
    if (__builtin_expect(after[0] == ' ' && after[1] > ' ', 1)) {
      at_ = after + 1;
      return true;
    }
    if (after != end_ && !IsSpace(*after)) return false;
    at_ = after;
    SkipSpaces();
    return true;
  }

  [[gnu::always_inline]] void SkipSpaces() {
    while (at_ != end_ && IsSpace(*at_)) ++at_;
  }

  const char *at_, *end_, *readable_;
};

template <typename ParseLine>
Lines ForEachLine(std::string_view text, bool comments, const Limits& limits, ParseLine parse) {
  Lines lines;
  const char* readable = text.data() + text.size();
  for (int64_t number = 0; !text.empty() && lines.bad.size() <= limits.bad_lines; ++number) {
    std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    Tokens tokens(comments ? line.substr(0, line.find('#')) : line, readable);
    if (tokens.done()) continue;
    bool good = parse(tokens, static_cast<int64_t>(lines.good.size()));
    (good ? lines.good : lines.bad).push_back(number);
  }
  return lines;
}

template <typename T>
uint8_t* Write(uint8_t* out, T value) {
  std::memcpy(out, &value, sizeof value);
  return out + sizeof value;
}

// Writes a value of any kind but text. Returns the end of what it wrote, or null if the value is bad.
[[gnu::noinline]] uint8_t* WriteValue(uint8_t* out, std::string_view token, Slot& slot, int64_t row) {
  if (slot.kind == Kind::kFloat) {
    double real;
    return ReadReal(token, &real) ? Write(out, static_cast<float>(real)) : nullptr;
  }
  uint64_t magnitude;
  bool negative;
  if (!ReadWhole(token, &magnitude, &negative)) return nullptr;
  if (negative && (slot.kind != Kind::kSigned || magnitude > kHuge)) return nullptr;
  if (slot.kind == Kind::kBool) return magnitude <= 1 ? Write(out, static_cast<uint8_t>(magnitude)) : nullptr;
  if (negative && slot.first_negative < 0) slot.first_negative = row;
  if (!negative && magnitude >= kHuge && slot.first_huge < 0) slot.first_huge = row;
  return Write(out, negative ? 0 - magnitude : magnitude);
}

// Writes one example's record. Returns the record's end, or null if the line is bad.
[[gnu::noinline]] uint8_t* WriteExample(uint8_t* out, const Tokens& line, std::vector<Slot>& slots,
                                        int64_t row, size_t room) {
  Tokens tokens = line;  // a copy that stays in registers, which writes through `out` cannot alias
  for (Slot& slot : slots) {
    const Kind kind = slot.kind;
    const size_t width = slot.width;
    const bool is_id = kind == Kind::kUnsigned || kind == Kind::kSigned;
    // The commonest slot by far, which needs none of the checks below.
    if (uint64_t id; is_id && width == 1 && room != 0 && tokens.NextSingle(&id)) {
      *out = 1;
      out = Write(out + slot.ragged, id);
      if (slot.first_huge < 0 && id >= kHuge) slot.first_huge = row;
      --room;
      continue;
    }
    uint64_t count;
    if (!tokens.NextCount(&count) || count > room) return nullptr;
    if (slot.ragged ? width != 1 && count % width != 0 : count != width) return nullptr;
    room -= count;
    if (kind == Kind::kText) {
      std::string_view first = count ? tokens.Next() : "", last = first;
      for (uint64_t i = 1; i < count && !last.empty(); ++i) last = tokens.Next();
      if (count && last.empty()) return nullptr;
      size_t bytes = last.data() + last.size() - first.data();
      out = std::copy_n(first.data(), bytes, WriteCount(out, static_cast<uint32_t>(bytes)));
      continue;
    }
    if (slot.ragged) out = WriteCount(out, static_cast<uint32_t>(width == 1 ? count : count / width));
    uint64_t bits = 0;
    if (is_id) {
      size_t taken = tokens.NextLongIds(count, out, bits);
      out += 8 * taken;
      count -= taken;
    }
    for (uint64_t value; count != 0; --count) {
      if (is_id && tokens.NextQuickly(&value)) {
        bits |= value;
        out = Write(out, value);
      } else if (!(out = WriteValue(out, tokens.Next(), slot, row))) {
        return nullptr;
      }
    }
    if (slot.first_huge < 0 && bits >= kHuge) slot.first_huge = row;
  }
  return tokens.done() ? out : nullptr;
}

bool ReadEntry(std::string_view token, Layout layout, bool first, Entry* entry) {
  size_t colon = token.find(':');
  if (colon == kNone) {
    *entry = {"label", token, {}};
    return first && (layout == Layout::kLibsvm || layout == Layout::kLibffm);
  }
  std::string_view left = token.substr(0, colon), right = token.substr(colon + 1);
  colon = right.find(':');
  if (layout == Layout::kLibffm) {
    if (colon == kNone) return false;
    *entry = {left, right.substr(0, colon), right.substr(colon + 1)};
    return !left.empty() && std::all_of(left.begin(), left.end(), IsDigit) && !entry->value.empty() &&
           !entry->weight.empty() && entry->weight.find(':') == kNone;
  }
  if (layout == Layout::kLibsvm) {
    *entry = left == "qid" ? Entry{left, right, {}} : Entry{"features", left, right};
    return colon == kNone && !left.empty() && !right.empty();
  }
  *entry = layout == Layout::kSlotValue ? Entry{left, right, {}} : Entry{right, left, {}};
  return colon == kNone && !entry->tag.empty();
}

}  // namespace

Lines ParseMultiSlot(std::string_view text, std::vector<Slot>& slots, const Limits& limits, uint8_t* out,
                     std::vector<int64_t>& offsets) {
  offsets.assign(1, 0);
  return ForEachLine(text, false, limits, [&](Tokens& tokens, int64_t row) {
    if (uint8_t* end = WriteExample(out + offsets.back(), tokens, slots, row, limits.values)) {
      offsets.push_back(end - out);
      return true;
    }
    for (Slot& slot : slots) {
      if (slot.first_negative == row) slot.first_negative = -1;
      if (slot.first_huge == row) slot.first_huge = -1;
    }
    return false;
  });
}

Lines ParseTagged(std::string_view text, Layout layout, std::vector<Tagged>& slots, const Limits& limits) {
  std::unordered_map<std::string_view, size_t> numbers;
  std::vector<Entry> entries;
  std::vector<size_t> targets;
  std::deque<std::string> scaled;
  const bool weighted = layout == Layout::kWeightedLibsvm;
  if (weighted) layout = Layout::kLibsvm;
  bool comments = layout == Layout::kLibsvm || layout == Layout::kLibffm;
  Lines lines = ForEachLine(text, comments, limits, [&](Tokens& tokens, int64_t row) {
    entries.clear(), scaled.clear();
    VowpalWabbitLine line(entries, scaled);
    for (size_t count = 0; !tokens.done(); ++count) {
      const std::string_view token = tokens.Next();
      if (count == limits.values) return false;
      if (layout == Layout::kVowpalWabbit) {
        if (!line.Add(token)) return false;
      } else if (weighted && count == 0) {
        const size_t colon = token.find(':');
        entries.push_back({"label", token.substr(0, colon), {}});
        entries.push_back({"weight", colon == kNone ? "1" : token.substr(colon + 1), {}});
      } else if (!ReadEntry(token, layout, count == 0, &entries.emplace_back())) {
        return false;
      }
    }
    if (layout == Layout::kVowpalWabbit && !line.has_features()) return false;
    targets.clear();
    size_t known = slots.size();
    for (size_t i = 0; i < entries.size() && slots.size() <= limits.tags; ++i) {
      if (i > 0 && entries[i].tag == entries[i - 1].tag) {
        targets.push_back(targets.back());
        continue;
      }
      auto [found, added] = numbers.try_emplace(entries[i].tag, slots.size());
      if (added) slots.push_back({std::string(entries[i].tag)});
      targets.push_back(found->second);
    }
    if (slots.size() > limits.tags) {
      for (; slots.size() > known; slots.pop_back()) numbers.erase(slots.back().tag);
      return false;
    }
    for (size_t i = 0; i < entries.size(); ++i) {
      Tagged& slot = slots[targets[i]];
      slot.offsets.resize(row + 1, static_cast<int64_t>(slot.values.size()));
      slot.values.Add(entries[i].value);
      if (!entries[i].weight.empty()) slot.weights.Add(entries[i].weight);
    }
    return true;
  });
  for (Tagged& slot : slots)
    slot.offsets.resize(lines.good.size() + 1, static_cast<int64_t>(slot.values.size()));
  return lines;
}

}  // namespace slotgraph
