// Splits cells into lists of items or words, and takes the rows of a joined table.
#include "features/cell_lists.h"

#include <stdexcept>

#include "text/text_tokens.h"

namespace slotgraph {
namespace {

constexpr std::string_view kWhitespace = " \t\n\v\f\r", kCommaOrSpace = ", \t\n\f\r", kQuotes = "'\"";
constexpr size_t kNone = std::string_view::npos;

bool IsWhitespace(char c) { return c == ' ' || (c >= '\t' && c <= '\r'); }

std::string_view TrimAny(std::string_view text, std::string_view characters) {
  const size_t first = text.find_first_not_of(characters);
  return first == kNone ? std::string_view() : text.substr(first, text.find_last_not_of(characters) + 1 - first);
}

// Appends the pieces between separators. `find(from)` gives the next separator's start and end. Empty text has none.
template <typename Find>
void AppendPieces(std::string_view text, Cells* lists, Find find) {
  for (size_t from = 0; !text.empty();) {
    const auto [start, end] = find(from);
    lists->words.push_back(lists->Word(text.substr(from, start - from)));
    if (start == kNone) break;
    from = end;
  }
}

// Appends the items of a list in square brackets, as Python, NumPy and JSON print it.
void AppendBracketed(std::string_view cell, Cells* lists) {
  std::string_view text = TrimAny(cell, "[] ");
  const auto after_gap = [&](size_t at) { return std::min(text.find_first_not_of(kCommaOrSpace, at), text.size()); };
  if (text.empty() || kQuotes.find(text[0]) == kNone) {
    return AppendPieces(text, lists, [&](size_t from) {
      const size_t start = text.find_first_of(kCommaOrSpace, from);
      return std::pair(start, after_gap(start));
    });
  }
  text = TrimAny(text, kQuotes);
  AppendPieces(text, lists, [&](size_t from) {
    for (size_t start = from; (start = text.find_first_of(kQuotes, start)) != kNone; ++start) {
      const size_t end = after_gap(start + 1);
      if (end > start + 1 && end < text.size() && kQuotes.find(text[end]) != kNone) return std::pair(start, end + 1);
    }
    return std::pair(kNone, kNone);
  });
}

// Returns whether the text is an array as SQL databases print it, or a set or a tuple as Python does.
bool IsEnclosed(std::string_view text) {
  if (text.size() < 2) return false;
  if (text.front() == '{') return text.back() == '}';
  if (text == "()" || text == "set()") return true;
  return text.front() == '(' && text.find_first_of("()", 1) == text.size() - 1 && text.back() == ')' && text.find(',') != kNone;
}

// Appends the items of such a list. Escapes, and quotes that enclose less than an item, are left to the reference.
bool AppendEnclosed(std::string_view cell, Cells* lists) {
  std::string_view text = cell == "set()" ? "" : cell.substr(1, cell.size() - 2);
  if (text.find('\\') != kNone) return false;
  while (!(text = TrimWhitespace(text)).empty()) {
    const bool is_quoted = kQuotes.find(text[0]) != kNone;
    const size_t end = std::min(text.find(is_quoted ? text[0] : ',', is_quoted), text.size());
    if (is_quoted && end == text.size()) return false;
    lists->words.push_back(lists->Word(text.substr(is_quoted, end - is_quoted)));
    text = TrimWhitespace(text.substr(end + is_quoted));
    if (!text.empty() && text[0] != ',') return false;
    text.remove_prefix(!text.empty());
  }
  return true;
}

void AppendSplit(std::string_view text, std::string_view separator, Cells* lists) {
  if (separator != " ") {
    return AppendPieces(text, lists, [&](size_t from) {
      const size_t start = text.find(separator, from);
      return std::pair(start, start + separator.size());
    });
  }
  AppendPieces(text, lists, [&](size_t start) {
    while (start < text.size() && !IsWhitespace(text[start])) ++start;
    size_t end = start;
    while (end < text.size() && IsWhitespace(text[end])) ++end;
    return std::pair(start < text.size() ? start : kNone, end);
  });
}

bool EndRow(Cells* lists) {
  lists->offsets.push_back(lists->words.size());
  return lists->words.size() <= INT32_MAX;
}

}  // namespace

std::string_view TrimWhitespace(std::string_view text) { return TrimAny(text, kWhitespace); }

bool Singles(const Cells& lists, Cells* singles) {
  for (size_t row = 0; row < lists.rows(); ++row) {
    const size_t first = lists.offsets[row], count = lists.offsets[row + 1] - first;
    if (count > 1) return false;
    singles->words.push_back(count ? lists.CopyTo(*singles, lists.words[first]) : 0);
  }
  return true;
}

bool Split(const Cells& cells, std::string_view separator, int version, Cells* lists) {
  lists->offsets.assign(1, 0);
  bool has_brackets = false, has_controls = false;
  for (const uint64_t& word : cells.words) {
    const Cell cell = cells.Read(word);
    const std::string_view text = TrimWhitespace(cell.text);
    has_controls |= text.find('\v') != kNone || text.find('\x1f') != kNone;
    has_brackets |= text.substr(0, 1) == "[";
    if (cell.kind != Cell::kText) {
      lists->words.push_back(cells.CopyTo(*lists, word));
    } else if (text.size() > 1 && text.front() == '[' && text.back() == ']') {
      AppendBracketed(text, lists);
    } else if (version > 2 && IsEnclosed(text)) {
      has_brackets = true;
      if (!AppendEnclosed(text, lists)) return false;
    } else {
      AppendSplit(text, separator, lists);
    }
    if (!EndRow(lists)) return false;
  }
  // In a column with brackets, the reference gives \v and \x1f other meanings.
  return !(has_brackets && has_controls);
}

bool SplitWeights(const Cells& items, std::string_view separator, Cells* ids, Cells* weights) {
  ids->offsets = weights->offsets = items.offsets;
  for (const uint64_t& word : items.words) {
    const Cell cell = items.Read(word);
    if (cell.kind != Cell::kText) return false;
    const size_t cut = cell.text.rfind(separator);
    ids->words.push_back(ids->Word(cell.text.substr(0, cut)));
    weights->words.push_back(weights->Word(cut == kNone ? "1" : cell.text.substr(cut + separator.size())));
  }
  return true;
}

void TakeRows(const Cells& table, const std::vector<int64_t>& rows, Cells* taken) {
  if (table.is_list()) taken->offsets.assign(1, 0);
  for (const int64_t row : rows) {
    if (!table.is_list()) {
      taken->words.push_back(row < 0 ? 0 : table.CopyTo(*taken, table.words[row]));
      continue;
    }
    for (size_t at = row < 0 ? 0 : table.offsets[row]; row >= 0 && at < table.offsets[row + 1]; ++at) {
      taken->words.push_back(table.CopyTo(*taken, table.words[at]));
    }
    if (!EndRow(taken)) throw std::length_error("the joined lists of one chunk have over 2**31 items");
  }
}

bool Words(const Cells& cells, bool null_words, std::string* lowered, Cells* lists) {
  std::vector<size_t> ends;
  for (const uint64_t& word : cells.words) {
    const Cell cell = cells.Read(word);
    if (cell.kind != Cell::kText) return false;
    if (!(null_words && IsMissingCell(cell.text))) lowered->append(cell.text);
    ends.push_back(lowered->size());
  }
  uint8_t bits = 0;
  for (char& c : *lowered) {
    bits |= c;
    c = IsDigit(c) ? c : static_cast<uint8_t>((c | 32) - 'a') < 26 ? c | 32 : ' ';
  }
  if (bits & 0x80) return false;  // other scripts need Unicode's tables
  lists->offsets.assign(1, 0);
  size_t start = 0;
  for (const size_t end : ends) {
    AppendSplit(TrimWhitespace(std::string_view(*lowered).substr(start, end - start)), " ", lists);
    if (!EndRow(lists)) return false;
    start = end;
  }
  return true;
}

}  // namespace slotgraph
