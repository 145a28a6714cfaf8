#include "text_lines.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "text_tokens.h"

namespace slotgraph {
namespace {

constexpr size_t kNone = std::string_view::npos;
constexpr uint64_t kHuge = uint64_t{1} << 63;

class Tokens {
 public:
  explicit Tokens(std::string_view line) : at_(line.data()), end_(at_ + line.size()) { SkipSpaces(); }

  bool done() const { return at_ == end_; }

  std::string_view Next() {
    const char* start = at_;
    while (at_ != end_ && !IsSpace(*at_)) ++at_;
    std::string_view token(start, at_ - start);
    SkipSpaces();
    return token;
  }

  // Takes the next token only if it is bare digits that fit in 64 bits, as nearly all are.
  bool NextPlain(uint64_t* result) {
    const char* at = at_;
    uint64_t value = 0;
    for (uint64_t eight; at - at_ < 16 && end_ - at >= 8 && EightDigits(at, &eight); at += 8) {
      value = value * 100000000 + eight;
    }
    for (; at != end_ && IsDigit(*at); ++at) {
      if (__builtin_mul_overflow(value, 10, &value) || __builtin_add_overflow(value, *at - '0', &value)) {
        return false;
      }
    }
    if (at == at_ || (at != end_ && !IsSpace(*at))) return false;
    *result = value;
    at_ = at;
    SkipSpaces();
    return true;
  }

 private:
  // Joins neighbouring digits, then pairs, then fours, within one little-endian word.
  static bool EightDigits(const char* text, uint64_t* value) {
    static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
    uint64_t word;
    std::memcpy(&word, text, 8);
    word ^= 0x3030303030303030;
    if ((word | (word + 0x0606060606060606)) & 0xf0f0f0f0f0f0f0f0) return false;
    word = (word * 10 + (word >> 8)) & 0x00ff00ff00ff00ff;
    word = (word * 100 + (word >> 16)) & 0x0000ffff0000ffff;
    *value = (word * 10000 + (word >> 32)) & 0xffffffff;
    return true;
  }

  void SkipSpaces() {
    while (at_ != end_ && IsSpace(*at_)) ++at_;
  }

  const char *at_, *end_;
};

template <typename ParseLine>
Lines ForEachLine(std::string_view text, bool comments, const Limits& limits, ParseLine parse) {
  Lines lines;
  for (int64_t number = 0; !text.empty() && lines.bad.size() <= limits.bad_lines; ++number) {
    std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    Tokens tokens(comments ? line.substr(0, line.find('#')) : line);
    if (tokens.done()) continue;
    bool good = parse(tokens, static_cast<int64_t>(lines.good.size()));
    (good ? lines.good : lines.bad).push_back(number);
  }
  return lines;
}

bool AddWhole(Tokens& tokens, Slot& slot, int64_t row) {
  uint64_t value;
  bool negative = false;
  if (!tokens.NextPlain(&value)) {
    uint64_t magnitude;
    if (!ReadWhole(tokens.Next(), &magnitude, &negative)) return false;
    if (negative && (slot.kind != Kind::kSigned || magnitude > kHuge)) return false;
    if (negative && slot.first_negative < 0) slot.first_negative = row;
    value = negative ? 0 - magnitude : magnitude;
  }
  if (slot.first_huge < 0 && !negative && value >= kHuge) slot.first_huge = row;
  slot.wholes.push_back(value);
  return slot.kind != Kind::kBool || value <= 1;
}

bool AddValue(Tokens& tokens, Slot& slot, int64_t row) {
  if (slot.kind == Kind::kText) {
    slot.texts.Add(tokens.Next());
    return true;
  }
  if (slot.kind != Kind::kFloat) return AddWhole(tokens, slot, row);
  double value;
  if (!ReadReal(tokens.Next(), &value)) return false;
  slot.reals.push_back(static_cast<float>(value));
  return true;
}

bool AddExample(Tokens& tokens, std::vector<Slot>& slots, int64_t row, size_t room) {
  for (Slot& slot : slots) {
    uint64_t count;
    if (!tokens.NextPlain(&count) || count > room) return false;
    if (slot.ragged ? slot.width != 1 && count % slot.width != 0 : count != slot.width) return false;
    room -= count;
    for (uint64_t i = 0; i < count; ++i) {
      if (tokens.done() || !AddValue(tokens, slot, row)) return false;
    }
    slot.offsets.push_back(slot.offsets.back() + static_cast<int64_t>(count));
  }
  return tokens.done();
}

void DropExample(Slot& slot, int64_t row) {
  slot.offsets.resize(row + 1);
  size_t count = slot.offsets.back();
  if (slot.kind == Kind::kText) {
    slot.texts.Truncate(count);
  } else if (slot.kind == Kind::kFloat) {
    slot.reals.resize(count);
  } else {
    slot.wholes.resize(count);
  }
  if (slot.first_negative == row) slot.first_negative = -1;
  if (slot.first_huge == row) slot.first_huge = -1;
}

struct Entry {
  std::string_view tag, value, weight;
};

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

Lines ParseMultiSlot(std::string_view text, std::vector<Slot>& slots, const Limits& limits) {
  return ForEachLine(text, false, limits, [&](Tokens& tokens, int64_t row) {
    if (AddExample(tokens, slots, row, limits.values)) return true;
    for (Slot& slot : slots) DropExample(slot, row);
    return false;
  });
}

Lines ParseTagged(std::string_view text, Layout layout, std::vector<Tagged>& slots, const Limits& limits) {
  std::unordered_map<std::string_view, size_t> numbers;
  std::vector<Entry> entries;
  std::vector<size_t> targets;
  bool comments = layout == Layout::kLibsvm || layout == Layout::kLibffm;
  Lines lines = ForEachLine(text, comments, limits, [&](Tokens& tokens, int64_t row) {
    entries.clear();
    while (!tokens.done()) {
      Entry entry;
      if (entries.size() == limits.values || !ReadEntry(tokens.Next(), layout, entries.empty(), &entry)) {
        return false;
      }
      entries.push_back(entry);
    }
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
  for (Tagged& slot : slots) slot.offsets.resize(lines.good.size() + 1, static_cast<int64_t>(slot.values.size()));
  return lines;
}

}  // namespace slotgraph
