// Packs examples into byte records, and unpacks them. The layout and the reference are in executor/data/records.py.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>
#include <vector>

namespace slotgraph {

struct Field {
  size_t item_bytes;
  bool ragged;  // otherwise each example has one item, and no count is stored
  int halvings = 0;  // its ids have 8 bytes in a column, and 8 >> halvings in a record

  size_t column_bytes() const { return item_bytes << halvings; }
};

constexpr uint8_t kLongCount = 255;
constexpr size_t kMaxCountBytes = 1 + sizeof(uint32_t);

inline uint8_t* WriteCount(uint8_t* out, uint32_t count) {
  *out++ = count < kLongCount ? static_cast<uint8_t>(count) : kLongCount;
  if (count < kLongCount) return out;
  std::memcpy(out, &count, sizeof count);
  return out + sizeof count;
}

// Most copies are of one id, for which a call to memcpy costs more than the copy.
inline void CopyItems(uint8_t* to, const uint8_t* from, size_t bytes) {
  if (bytes == 8) {
    std::memcpy(to, from, 8);
  } else if (bytes != 0) {
    std::memcpy(to, from, bytes);
  }
}

// Calls body(an unsigned integer of this many bytes): 1, 2, 4 or 8.
template <typename Body>
auto WithUnsigned(size_t bytes, Body body) {
  return bytes == 1 ? body(uint8_t{}) : bytes == 2 ? body(uint16_t{}) : bytes == 4 ? body(uint32_t{}) : body(uint64_t{});
}

template <typename Stored>
uint8_t* UnpackId(uint8_t* to, const uint8_t* from) {
  Stored id;
  std::memcpy(&id, from, sizeof id);
  const uint64_t wide = id;
  std::memcpy(to, &wide, sizeof wide);
  return to + sizeof wide;
}

// Copies items from a record to a column, widening narrow ids. Returns the end of what it wrote.
inline uint8_t* UnpackItems(uint8_t* to, const uint8_t* from, size_t bytes, int halvings) {
  if (!halvings) return CopyItems(to, from, bytes), to + bytes;
  return WithUnsigned(8 >> halvings, [&](auto id) {
    for (const uint8_t* end = from + bytes; from < end; from += sizeof id) to = UnpackId<decltype(id)>(to, from);
    return to;
  });
}

// Where a field's items lie. `offsets` counts items, and is null unless the field is ragged.
struct ColumnView {
  const uint8_t* items;
  const int64_t* offsets;
};

// Packs columns into records. `out` has room for all the items and kMaxCountBytes for each count. `offsets` gets one
// more entry than there are rows.
inline void Pack(const std::vector<Field>& fields, const std::vector<ColumnView>& columns, size_t rows,
                 uint8_t* out, int64_t* offsets) {
  uint8_t* at = out;
  offsets[0] = 0;
  for (size_t row = 0; row < rows; ++row) {
    for (size_t f = 0; f < fields.size(); ++f) {
      size_t first = row, count = 1, item_bytes = fields[f].item_bytes;
      if (fields[f].ragged) {
        first = columns[f].offsets[row];
        count = columns[f].offsets[row + 1] - first;
        at = WriteCount(at, static_cast<uint32_t>(count));
      }
      CopyItems(at, columns[f].items + first * item_bytes, count * item_bytes);
      at += count * item_bytes;
    }
    offsets[row + 1] = at - out;
  }
}

// Packs columns without ragged fields. Each field is at the same place in every record, so a short loop copies it.
inline void PackFixed(const std::vector<Field>& fields, const std::vector<ColumnView>& columns, size_t rows, uint8_t* out, int64_t* offsets) {
  constexpr size_t kRows = 64;
  size_t record_bytes = 0;
  for (const Field& field : fields) record_bytes += field.item_bytes;
  for (size_t row = 0; row <= rows; ++row) offsets[row] = row * record_bytes;
  for (size_t first = 0; first < rows; first += kRows) {
    uint8_t* field = out + first * record_bytes;
    for (size_t f = 0; f < fields.size(); field += fields[f++].item_bytes) {
      const auto copy = [=, items = columns[f].items, count = std::min(kRows, rows - first)](auto bytes) {
        for (size_t row = 0; row < count; ++row) std::memcpy(field + row * record_bytes, items + (first + row) * bytes, bytes);
      };
      const size_t bytes = fields[f].item_bytes;
      const bool is_one_number = bytes == 1 || bytes == 2 || bytes == 4 || bytes == 8;
      is_one_number ? WithUnsigned(bytes, [&](auto number) { copy(std::integral_constant<size_t, sizeof number>{}); }) : copy(bytes);
    }
  }
}

// Chosen records, in the order in which they are wanted.
struct Selection {
  const uint8_t* bytes;
  size_t size;
  const int64_t* starts;
  size_t rows;

  // Calls `visit(row, field, items, count)` for every field of every record, checking every bound.
  template <typename Visit>
  void ForEach(const std::vector<Field>& fields, Visit visit) const {
    constexpr size_t kAhead = 4, kPrefetchBytes = 256;
    const Field* layout = fields.data();
    const size_t field_count = fields.size(), end = size;
    const uint8_t* base = bytes;
    for (size_t row = 0; row < rows; ++row) {
      for (size_t ahead = 0; row + kAhead < rows && ahead < kPrefetchBytes; ahead += 64) {
        size_t later = static_cast<size_t>(starts[row + kAhead]) + ahead;
        if (later < end) __builtin_prefetch(base + later);
      }
      size_t at = static_cast<size_t>(starts[row]);
      Require(at <= end);
      for (size_t f = 0; f < field_count; ++f) {
        uint32_t count = 1;
        if (layout[f].ragged) {
          Require(at < end);
          if ((count = base[at++]) == kLongCount) {
            Require(sizeof count <= end - at);
            std::memcpy(&count, base + at, sizeof count);
            at += sizeof count;
          }
        }
        size_t length = count * layout[f].item_bytes;
        Require(length <= end - at);
        visit(row, f, base + at, count);
        at += length;
      }
    }
  }

  static void Require(bool holds) {
    if (!holds) throw std::invalid_argument("a record runs past the end of its bytes");
  }
};

// Fills `offsets[f]`, which has `rows` + 1 entries, for each ragged field. Returns each field's bytes.
inline std::vector<size_t> MeasureColumns(const std::vector<Field>& fields, const Selection& records,
                                          const std::vector<int64_t*>& offsets) {
  std::vector<size_t> sizes(fields.size());
  for (int64_t* column : offsets) {
    if (column) column[0] = 0;
  }
  records.ForEach(
      fields, [totals = sizes.data(), columns = offsets.data()](size_t row, size_t f, auto, size_t count) {
        totals[f] += count;
        if (columns[f]) columns[f][row + 1] = static_cast<int64_t>(totals[f]);
      });
  for (size_t f = 0; f < fields.size(); ++f) sizes[f] *= fields[f].column_bytes();
  return sizes;
}

inline void FillColumns(const std::vector<Field>& fields, const Selection& records,
                        std::vector<uint8_t*> columns) {
  records.ForEach(fields,
                  [to = columns.data(), layout = fields.data()](size_t, size_t f, auto items, size_t count) {
                    to[f] = UnpackItems(to[f], items, count * layout[f].item_bytes, layout[f].halvings);
                  });
}

// Unpacks records without ragged fields. Each field is at the same place in every record, so a short loop copies it.
inline void FillFixedColumns(const std::vector<Field>& fields, const Selection& records, std::vector<uint8_t*> columns) {
  constexpr size_t kRows = 32;
  size_t record_bytes = 0;
  for (const Field& field : fields) record_bytes += field.item_bytes;
  for (size_t row = 0; row < records.rows; ++row) {
    const auto start = static_cast<size_t>(records.starts[row]);
    Selection::Require(start <= records.size && record_bytes <= records.size - start);
  }
  for (size_t first = 0; first < records.rows; first += kRows) {
    const size_t count = std::min(kRows, records.rows - first), last = std::min(first + 2 * kRows, records.rows);
    const int64_t* starts = records.starts + first;
    const uint8_t* field = records.bytes;
    for (size_t f = 0, asked = first + count; f < fields.size(); field += fields[f++].item_bytes) {
      // The next rows are prefetched a few at a time, so that the requests never wait for each other.
      for (; asked < last && (asked - first - count) * fields.size() < (f + 1) * kRows; ++asked) {
        const uint8_t* record = records.bytes + records.starts[asked];
        for (size_t at = 0; at < record_bytes + 63; at += 64) __builtin_prefetch(record + std::min(at, record_bytes), 0, 2);
      }
      const auto rows = [=, start = columns[f]](auto unpack) {
        uint8_t* to = start;
        for (size_t row = 0; row < count; ++row) to = unpack(to, field + starts[row]);
        return to;
      };
      const Field own = fields[f];
      if (own.halvings && own.column_bytes() == 8) {
        columns[f] = WithUnsigned(own.item_bytes, [&](auto id) { return rows([](auto... ends) { return UnpackId<decltype(id)>(ends...); }); });
      } else if (!own.halvings && own.item_bytes == 4) {
        columns[f] = rows([](auto... ends) { return UnpackItems(ends..., 4, 0); });
      } else {
        columns[f] = rows([own](auto... ends) { return UnpackItems(ends..., own.item_bytes, own.halvings); });
      }
    }
  }
}

}  // namespace slotgraph
