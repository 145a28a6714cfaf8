// Reads cells from Arrow arrays, through Arrow's C data interface.
#include <cstdio>
#include <cstdlib>

#include "features/cell_sources.h"
#include "text/times.h"

namespace slotgraph {
namespace {

// A range of an array, counted from the start of its buffers.
struct Slice {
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

Slice Whole(const ArrowArray& array) { return {array, array.offset, array.offset + array.length}; }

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
bool AppendReals(Slice slice, Cells* column) {
  column->has_numbers = true;
  return slice.Append(column, [&](int64_t at) { return column->Word(slice.buffer<Real>(1)[at]); });
}

template <typename Offset>
bool AppendStrings(Slice slice, Cells* column) {
  const Offset* offsets = slice.buffer<Offset>(1);
  const char* bytes = slice.buffer<char>(2);
  return slice.Append(column, [&](int64_t at) {
    const std::string_view text(bytes + offsets[at], offsets[at + 1] - offsets[at]);
    const bool padded = offsets[slice.end] - offsets[at] >= static_cast<Offset>(Cells::kWordBytes);
    return padded ? column->PaddedWord(text) : column->Word(text);
  });
}

// Reads times in units of 1/`per_second`, as the ISO text that Arrow would print. Whole days are printed as dates.
template <typename Count>
bool AppendTimes(Slice slice, int64_t per_second, int64_t seconds_each, const char* ending, Cells* column) {
  return slice.Append(column, [&](int64_t at) {
    const int64_t count = slice.buffer<Count>(1)[at], fraction = (count % per_second + per_second) % per_second;
    const double seconds = static_cast<double>(count / per_second - (count % per_second < 0)) * seconds_each;
    const auto part = [&](TimePart which) { return static_cast<int>(PartOf(seconds, which)); };
    char text[48];
    const int size = std::snprintf(text, sizeof text, "%04d-%02d-%02d %02d:%02d:%02d.%09d%s", part(TimePart::kYear), part(TimePart::kMonth),
                                   part(TimePart::kDay), part(TimePart::kHour), part(TimePart::kMinute),
                                   static_cast<int>(seconds - 60 * std::floor(seconds / 60)), static_cast<int>(fraction * (1000000000 / per_second)), ending);
    return column->KeptWord({text, seconds_each > 1 ? 10 : static_cast<size_t>(size)});
  });
}

// Reads 128-bit decimals as text without trailing zeros, so that 5.00 is 5.
bool AppendDecimals(Slice slice, int scale, Cells* column) {
  return scale >= 0 && scale <= 38 && slice.Append(column, [&](int64_t at) {
    __int128 value;
    std::memcpy(&value, slice.buffer<char>(1) + at * sizeof value, sizeof value);
    std::string text;
    int place = -scale;
    for (__int128 rest = value; rest || place <= 0; rest /= 10, ++place) {
      if (!place && !text.empty()) text += '.';
      if (rest % 10 || place >= 0 || !text.empty()) text += '0' + std::abs(static_cast<int>(rest % 10));
    }
    text.append(value < 0, '-');
    return column->KeptWord(std::string(text.rbegin(), text.rend()));
  });
}

bool AppendStringViews(Slice slice, Cells* column) {
  return slice.Append(column, [&](int64_t at) {
    const int32_t* view = slice.buffer<int32_t>(1) + 4 * at;
    return column->Word(std::string_view(view[0] <= 12 ? reinterpret_cast<const char*>(view + 1) : slice.buffer<char>(2 + view[2]) + view[3], view[0]));
  });
}

// Returns whether the type is an extension, whose values may mean anything. The metadata is a count, and then each
// key and value with its length.
bool IsExtension(const ArrowSchema& schema) {
  const char* at = schema.metadata;
  const auto number = [&] {
    int32_t value;
    return std::memcpy(&value, at, sizeof value), at += sizeof value, value;
  };
  for (int32_t left = at ? 2 * number() : 0; left > 0; --left) {
    const int32_t size = number();
    if (std::string_view(at, size) == "ARROW:extension:name") return true;
    at += size;
  }
  return false;
}

bool AppendValues(const ArrowSchema& schema, Slice slice, Cells* column);

// Reads a dictionary array, such as pandas' categories. The dictionary's words are made once, and then repeated.
bool AppendFromDictionary(const ArrowSchema& schema, Slice slice, Cells* column) {
  const size_t first = column->words.size();
  if (!AppendValues(*schema.dictionary, Whole(*slice.array.dictionary), column)) return false;
  const std::vector<uint64_t> dictionary(column->words.begin() + first, column->words.end());
  column->words.resize(first);
  return WithInteger(schema.format, [&](auto type) {
    bool inside = true;
    slice.Append(column, [&](int64_t at) {
      const auto index = static_cast<uint64_t>(slice.buffer<decltype(type)>(1)[at]);
      return (inside &= index < dictionary.size()) ? dictionary[index] : 0;
    });
    return inside;
  });
}

bool AppendValues(const ArrowSchema& schema, Slice slice, Cells* column) {
  const std::string_view format = schema.format;
  if (IsExtension(schema)) return false;
  if (slice.begin == slice.end) return true;
  if (schema.dictionary) return AppendFromDictionary(schema, slice, column);
  if (format == "u") return AppendStrings<int32_t>(slice, column);
  if (format == "U") return AppendStrings<int64_t>(slice, column);
  if (format == "vu") return AppendStringViews(slice, column);
  if (format == "tdD") return AppendTimes<int32_t>(slice, 1, 86400, "", column);
  if (format.size() > 3 && format.substr(0, 2) == "ts") {
    const int64_t per_second = format[2] == 's' ? 1 : format[2] == 'm' ? 1000 : format[2] == 'u' ? 1000000 : 1000000000;
    return AppendTimes<int64_t>(slice, per_second, 1, format.size() > 4 ? "Z" : "", column);
  }
  if (int scale, bits = 128; std::sscanf(schema.format, "d:%*d,%d,%d", &scale, &bits) > 0) return bits == 128 && AppendDecimals(slice, scale, column);
  if (format == "f") return AppendReals<float>(slice, column);
  if (format == "g") return AppendReals<double>(slice, column);
  if (format == "b") return slice.Append(column, [&](int64_t at) { return column->Word(slice.Bit(1, at) ? "true" : "false"); });
  if (format == "n") return column->words.resize(column->words.size() + slice.end - slice.begin), true;
  return WithInteger(format, [&](auto type) {
    column->has_numbers = true;
    return slice.Append(column, [&](int64_t at) { return column->Word(slice.buffer<decltype(type)>(1)[at]); });
  });
}

// Reads lists, of which `start(row)` gives each one's first item.
template <typename Start>
bool ReadLists(const ArrowSchema& schema, Slice slice, Cells* column, Start start) {
  const ArrowArray& items = *slice.array.children[0];
  column->offsets.assign(1, 0);
  // A missing list may still span some items, so each run of lists between such is read by itself.
  for (int64_t at = slice.begin, first = at; at <= slice.end; ++at) {
    const bool is_skipped = at == slice.end || (!slice.IsValid(at) && start(at + 1) != start(at));
    if (is_skipped && !AppendValues(*schema.children[0], {items, items.offset + start(first), items.offset + start(at)}, column)) return false;
    if (at == slice.end) break;
    const int64_t end = column->offsets.back() + (is_skipped ? 0 : start(at + 1) - start(at));
    if (end > INT32_MAX) return false;
    column->offsets.push_back(end);
    if (is_skipped) first = at + 1;
  }
  return true;
}

}  // namespace

bool ReadArrow(const ArrowSchema& schema, const ArrowArray& array, int64_t first, int64_t count, Cells* column) {
  const std::string_view format = schema.format;
  const Slice slice{array, array.offset + first, array.offset + first + count};
  if (IsExtension(schema) || first + count > array.length) return false;
  if (!count) return true;
  if (format == "+l") return ReadLists(schema, slice, column, [&](int64_t at) -> int64_t { return slice.buffer<int32_t>(1)[at]; });
  if (format == "+L") return ReadLists(schema, slice, column, [&](int64_t at) { return slice.buffer<int64_t>(1)[at]; });
  if (format.substr(0, 3) == "+w:") return ReadLists(schema, slice, column, [size = std::atoll(schema.format + 3)](int64_t at) -> int64_t { return at * size; });
  return AppendValues(schema, slice, column);
}

}  // namespace slotgraph
