// Splits cells into lists of items or words, and takes the rows of a joined table.
#include "features/cell_lists.h"

#include "text/text_tokens.h"
#include "text/unicode.h"

namespace slotgraph {
namespace {

constexpr std::string_view kWhitespace = " \t\n\v\f\r", kCommaOrSpace = ", \t\n\f\r", kQuotes = "'\"";
constexpr size_t kNone = std::string_view::npos;

std::string_view TrimAny(std::string_view text, std::string_view characters) {
  const size_t first = text.find_first_not_of(characters);
  return first == kNone ? std::string_view() : text.substr(first, text.find_last_not_of(characters) + 1 - first);
}

// The lists that are being made. In a column with any printed list, the reference joins items with ASCII's unit
// separator before it splits them, and doesn't take \v for a space.
struct Lists {
  Cells* cells;
  bool has_printed = false;

  bool IsWhitespace(char c) const { return c == ' ' || (c >= '\t' && c <= '\r' && !(has_printed && c == '\v')); }

  void Add(std::string_view item, bool is_kept = true) {
    for (size_t end; true; item.remove_prefix(end + 1)) {
      end = has_printed ? item.find('\x1f') : kNone;
      cells->words.push_back(is_kept ? cells->Word(item.substr(0, end)) : cells->KeptWord(item.substr(0, end)));
      if (end == kNone) return;
    }
  }

  bool EndRow(size_t most) {
    cells->offsets.push_back(cells->words.size());
    return cells->words.size() <= std::min<size_t>(most, INT32_MAX);
  }
};

// Appends the pieces between separators. `find(from)` gives the next separator's start and end. Empty text has none.
template <typename Find>
void AppendPieces(std::string_view text, Lists lists, Find find) {
  for (size_t from = 0; !text.empty();) {
    const auto [start, end] = find(from);
    lists.Add(text.substr(from, start - from));
    if (start == kNone) break;
    from = end;
  }
}

// Appends the items of a list in square brackets, as Python, NumPy and JSON print it.
void AppendBracketed(std::string_view cell, Lists lists) {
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

// Appends the items of such a list. Quotes count only around a whole item, in which a backslash escapes a character.
void AppendEnclosed(std::string_view cell, Lists lists) {
  std::string_view text = TrimWhitespace(cell == "set()" ? "" : cell.substr(1, cell.size() - 2));
  const size_t first = lists.cells->words.size();
  while (!(text = TrimWhitespace(text)).empty()) {
    std::string unquoted;
    size_t end = 1;
    const bool opens = kQuotes.find(text[0]) != kNone;
    for (; opens && end < text.size() && text[end] != text[0]; ++end) unquoted += text[end += text[end] == '\\' && end + 1 < text.size()];
    const size_t next = std::min(text.find_first_not_of(kWhitespace, end + 1), text.size());
    const bool is_quoted = opens && end < text.size() && (next == text.size() || text[next] == ',');
    end = is_quoted ? next : std::min(text.find(','), text.size());
    lists.Add(is_quoted ? unquoted : text.substr(0, end), !is_quoted);
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  if (lists.cells->words.size() == first + 1 && !lists.cells->words.back()) lists.cells->words.pop_back();
}

void AppendSplit(std::string_view text, std::string_view separator, Lists lists) {
  if (separator != " ") {
    return AppendPieces(text, lists, [&](size_t from) {
      const size_t start = text.find(separator, from);
      return std::pair(start, start + separator.size());
    });
  }
  AppendPieces(text, lists, [&](size_t start) {
    while (start < text.size() && !lists.IsWhitespace(text[start])) ++start;
    size_t end = start;
    while (end < text.size() && lists.IsWhitespace(text[end])) ++end;
    return std::pair(start < text.size() ? start : kNone, end);
  });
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

bool Split(const Cells& cells, std::string_view separator, int version, size_t most, Cells* split) {
  split->offsets.assign(1, 0);
  const auto is_printed = [&](const uint64_t& word) {
    const std::string_view text = TrimWhitespace(cells.Read(word).text);
    return text.substr(0, 1) == "[" || (version > 2 && IsEnclosed(text));
  };
  Lists lists{split, std::any_of(cells.words.begin(), cells.words.end(), is_printed)};
  for (const uint64_t& word : cells.words) {
    const Cell cell = cells.Read(word);
    const std::string_view text = TrimWhitespace(cell.text);
    if (cell.kind != Cell::kText) {
      split->words.push_back(cells.CopyTo(*split, word));
    } else if (text.size() > 1 && text.front() == '[' && text.back() == ']') {
      AppendBracketed(text, lists);
    } else if (version > 2 && IsEnclosed(text)) {
      AppendEnclosed(text, lists);
    } else {
      AppendSplit(text, separator, lists);
    }
    if (!lists.EndRow(most)) return false;
  }
  return true;
}

void SplitWeights(const Cells& items, std::string_view separator, Cells* ids, Cells* weights) {
  ids->offsets = weights->offsets = items.offsets;
  for (const uint64_t& word : items.words) {
    const std::string_view text = items.Read(word).text;
    const size_t cut = text.rfind(separator);
    ids->words.push_back(ids->Word(text.substr(0, cut)));
    weights->words.push_back(weights->Word(cut == kNone ? "1" : text.substr(cut + separator.size())));
  }
}

bool TakeRows(const Cells& table, const std::vector<int64_t>& rows, size_t most, Cells* taken) {
  if (table.is_list()) taken->offsets.assign(1, 0);
  for (const int64_t row : rows) {
    if (!table.is_list()) {
      taken->words.push_back(row < 0 ? 0 : table.CopyTo(*taken, table.words[row]));
      continue;
    }
    for (size_t at = row < 0 ? 0 : table.offsets[row]; row >= 0 && at < table.offsets[row + 1]; ++at) {
      taken->words.push_back(table.CopyTo(*taken, table.words[at]));
    }
    if (!Lists{taken}.EndRow(most)) return false;
  }
  return true;
}

bool Words(const Cells& texts, bool null_words, size_t most, std::string* lowered, Cells* lists) {
  constexpr size_t kMostBytesPerItem = 64;
  std::vector<size_t> ends;
  for (size_t row = 0; row < texts.rows(); ++row) {
    for (size_t at = texts.Start(row); at < texts.Start(row + 1); ++at) {
      const std::string_view text = texts.Read(texts.words[at]).text;
      if (!(null_words && IsMissingCell(text))) AppendWords(text, lowered), lowered->push_back(' ');
    }
    if (lowered->size() / kMostBytesPerItem > most) return false;
    ends.push_back(lowered->size());
  }
  lists->offsets.assign(1, 0);
  size_t start = 0;
  for (const size_t end : ends) {
    AppendSplit(TrimWhitespace(std::string_view(*lowered).substr(start, end - start)), " ", {lists});
    if (!Lists{lists}.EndRow(most)) return false;
    start = end;
  }
  return true;
}

}  // namespace slotgraph
