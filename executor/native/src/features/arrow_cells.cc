// Reads cells from Arrow arrays, through Arrow's C data interface.
#include "features/cell_sources.h"

namespace slotgraph {
namespace {

// A range of an array, counted from the start of its buffers.
struct Span {
  const ArrowArray& array;
  int64_t begin, end;

  template <typename T>
  const T* buffer(int number) const { return static_cast<const T*>(array.buffers[number]); }
  bool Bit(int number, int64_t at) const { return buffer<uint8_t>(number)[at / 8] >> at % 8 & 1; }
  bool IsValid(int64_t at) const { return !array.null_count || !array.buffers[0] || Bit(0, at); }

  template <typename WordOf>
  bool Append(Cells* column, WordOf word_of) const {
    column->words.resize(column->words.size() + (end - begin));
    uint64_t* word = column->words.data() + column->words.size() - (end - begin);
    for (int64_t at = begin; at < end; ++at) *word++ = IsValid(at) ? word_of(at) : 0;
    return true;
  }
};

Span Whole(const ArrowArray& array) { return {array, array.offset, array.offset + array.length}; }

// Calls visit with a value of the integer type that the format names.
template <typename Visit>
bool WithInteger(std::string_view format, Visit visit) {
  switch (format.size() == 1 ? format[0] : 0) {
    case 'c': return visit(int8_t{});
    case 'C': return visit(uint8_t{});
    case 's': return visit(int16_t{});
    case 'S': return visit(uint16_t{});
    case 'i': return visit(int32_t{});
    case 'I': return visit(uint32_t{});
    case 'l': return visit(int64_t{});
    case 'L': return visit(uint64_t{});
    default: return false;
  }
}

template <typename Real>
bool AppendReals(Span span, Cells* column) {
  column->has_numbers = true;
  return span.Append(column, [&](int64_t at) { return column->Word(span.buffer<Real>(1)[at]); });
}

template <typename Offset>
bool AppendStrings(Span span, Cells* column) {
  const Offset* offsets = span.buffer<Offset>(1);
  const char* bytes = span.buffer<char>(2);
  return span.Append(column, [&](int64_t at) {
    const std::string_view text(bytes + offsets[at], offsets[at + 1] - offsets[at]);
    const bool padded = offsets[span.end] - offsets[at] >= static_cast<Offset>(Cells::kWordBytes);
    return padded ? column->PaddedWord(text) : column->Word(text);
  });
}

bool AppendValues(const ArrowSchema& schema, Span span, Cells* column);

// Reads a dictionary array, such as pandas' categories. The dictionary's words are made once, and then repeated.
bool AppendFromDictionary(const ArrowSchema& schema, Span span, Cells* column) {
  const std::string_view format = schema.dictionary->format;
  const size_t first = column->words.size();
  if ((format != "u" && format != "U") || !AppendValues(*schema.dictionary, Whole(*span.array.dictionary), column)) return false;
  const std::vector<uint64_t> dictionary(column->words.begin() + first, column->words.end());
  column->words.resize(first);
  return WithInteger(schema.format, [&](auto type) {
    bool inside = true;
    span.Append(column, [&](int64_t at) {
      const auto index = static_cast<uint64_t>(span.buffer<decltype(type)>(1)[at]);
      return (inside &= index < dictionary.size()) ? dictionary[index] : 0;
    });
    return inside;
  });
}

bool AppendValues(const ArrowSchema& schema, Span span, Cells* column) {
  const std::string_view format = schema.format;
  if (schema.metadata) return false;  // an extension type, whose values may mean anything
  if (schema.dictionary) return AppendFromDictionary(schema, span, column);
  if (format == "u") return AppendStrings<int32_t>(span, column);
  if (format == "U") return AppendStrings<int64_t>(span, column);
  if (format == "f") return AppendReals<float>(span, column);
  if (format == "g") return AppendReals<double>(span, column);
  if (format == "b") return span.Append(column, [&](int64_t at) { return column->Word(span.Bit(1, at) ? "true" : "false"); });
  if (format == "n") return column->words.resize(column->words.size() + span.end - span.begin), true;
  return WithInteger(format, [&](auto type) {
    column->has_numbers = true;
    return span.Append(column, [&](int64_t at) { return column->Word(span.buffer<decltype(type)>(1)[at]); });
  });
}

template <typename Offset>
bool ReadLists(const ArrowSchema& schema, Span span, Cells* column) {
  const Offset* offsets = span.buffer<Offset>(1);
  const ArrowArray& items = *span.array.children[0];
  column->offsets.assign(1, 0);
  for (int64_t at = span.begin; at < span.end; ++at) {
    // A missing list may still span some items.
    if (offsets[at + 1] - offsets[span.begin] > INT32_MAX || (!span.IsValid(at) && offsets[at + 1] != offsets[at])) return false;
    column->offsets.push_back(offsets[at + 1] - offsets[span.begin]);
  }
  return AppendValues(*schema.children[0], {items, items.offset + offsets[span.begin], items.offset + offsets[span.end]}, column);
}

}  // namespace

bool ReadArrow(const ArrowSchema& schema, const ArrowArray& array, Cells* column) {
  const std::string_view format = schema.format;
  if (schema.metadata || array.length == 0) return false;
  if (format == "+l") return ReadLists<int32_t>(schema, Whole(array), column);
  if (format == "+L") return ReadLists<int64_t>(schema, Whole(array), column);
  return AppendValues(schema, Whole(array), column);
}

}  // namespace slotgraph
