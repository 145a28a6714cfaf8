// Splits delimited text, such as CSV without quotes, into cells.
#include "features/cell_sources.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace slotgraph {
namespace {

constexpr size_t kBlock = 64;

// Returns a mask with a bit for each of kBlock bytes that equals `one` or `other`.
uint64_t Marks(const char* block, char one, char other) {
  uint64_t marks = 0;
#ifdef __x86_64__  // which always has SSE2
  for (size_t at = 0; at < kBlock; at += 16) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(block + at));
    const __m128i found = _mm_or_si128(_mm_cmpeq_epi8(bytes, _mm_set1_epi8(one)), _mm_cmpeq_epi8(bytes, _mm_set1_epi8(other)));
    marks |= static_cast<uint64_t>(_mm_movemask_epi8(found)) << at;
  }
#else
  for (size_t at = 0; at < kBlock; ++at) marks |= uint64_t{block[at] == one || block[at] == other} << at;
#endif
  return marks;
}

bool IsPlain(std::string_view text) {
  if (text.empty() || text.back() != '\n' || text.find('"') != text.npos || text.substr(0, 3) == "\xef\xbb\xbf") return false;
  for (size_t at = 0; (at = text.find('\r', at)) != text.npos;) {
    if (text[++at] != '\n') return false;
  }
  return true;
}

// Returns whether a line has only delimiters and spaces. It must end in a newline.
bool IsBlank(const char* line, char delimiter) {
  while (*line == delimiter || *line == ' ' || *line == '\r') ++line;
  return *line == '\n';
}

}  // namespace

size_t CountLines(std::string_view text) {
  size_t count = 0;
  // Byte-sized counts let the compiler compare a vector at a time.
  for (; text.size() >= 240; text.remove_prefix(240)) {
    uint8_t own = 0;
    for (size_t at = 0; at < 240; ++at) own += text[at] == '\n';
    count += own;
  }
  count += std::count(text.begin(), text.end(), '\n');
  return count;
}

bool SplitDelimited(std::string_view text, char delimiter, const std::vector<Cells*>& columns, size_t* rows) {
  *rows = CountLines(text);
  // Every cell takes a byte, which bounds the room that is made before the lines have been checked.
  if (!IsPlain(text) || columns.empty() || *rows * columns.size() > text.size() || delimiter == '\n') return false;
  struct Target {
    Cells* cells;
    uint64_t* words;
  };
  std::vector<Target> targets;
  for (Cells* column : columns) {
    if (column) column->words.resize(*rows);
    targets.push_back({column, column ? column->words.data() : nullptr});
  }
  const char *const data = text.data(), *const end = data + text.size(), *cell = data, *line = data;
  const Target *const first = targets.data(), *const last = &targets.back(), *target = first;
  size_t row = 0;
  const auto split = [&](const char* block, uint64_t marks, auto word_of) __attribute__((always_inline)) {
    for (; marks; marks &= marks - 1) {
      const char* edge = block + __builtin_ctzll(marks);
      if (target != last) {
        if (target->cells) target->words[row] = word_of(target->cells, std::string_view(cell, edge - cell));
        ++target;
      } else {
        if (*edge != '\n' || IsBlank(line, delimiter)) return false;
        const size_t size = edge - cell - (edge > cell && edge[-1] == '\r');
        if (target->cells) target->words[row] = word_of(target->cells, std::string_view(cell, size));
        target = first, line = edge + 1, ++row;
      }
      cell = edge + 1;
    }
    return true;
  };
  const char* block = data;
  for (; end - block >= static_cast<ptrdiff_t>(kBlock + Cells::kWordBytes); block += kBlock) {
    const auto padded = [](Cells* cells, std::string_view each) __attribute__((always_inline)) { return cells->PaddedWord(each); };
    if (!split(block, Marks(block, delimiter, '\n'), padded)) return false;
  }
  for (; block < end; ++block) {
    const auto exact = [](Cells* cells, std::string_view each) { return cells->Word(each); };
    if (!split(block, *block == delimiter || *block == '\n', exact)) return false;
  }
  // A line with too few cells has had its newline taken for a delimiter.
  return row == *rows;
}

}  // namespace slotgraph
