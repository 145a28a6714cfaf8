// The second half of the feature plan, which encodes keys and numbers as the records that the model reads. Reference:
// executor/data/features/plan/encoders.py.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <vector>

#include "base/description.h"
#include "features/extracted.h"
#include "features/records.h"

namespace slotgraph {

// The fields of executor/data/features/plan/encoders.py's Encoding, and how the column is stored.
struct Encoding {
  enum Kind { kKeys, kHashed, kVocabulary, kBuckets, kScaled, kNumber, kText, kKinds };

  Kind kind;
  uint64_t hashed_rows;  // besides the one for a missing value
  std::shared_ptr<const IdMap> vocabulary;
  std::vector<double> numbers;  // the boundaries of buckets; or all the means, and then the deviations
  bool log;
  bool single;         // whether the numbers were float32, so the logarithm is taken in float32 too
  size_t width;        // the items in each example, or 0 for any number
  size_t value_bytes;  // in a record
};

// Reads a list of what executor/data/features/plan/compiled.py describes.
inline std::vector<Encoding> ReadEncodings(Part described) {
  std::vector<Encoding> encodings;
  std::map<size_t, std::shared_ptr<const IdMap>> vocabularies;
  for (const Part each : described.Items()) {
    const auto kind = static_cast<Encoding::Kind>(each("kind").Below(Encoding::kKinds));
    Encoding& read = encodings.emplace_back(Encoding{kind, each("hashed_rows"), nullptr, each("numbers").Items<double>(), each("log"), each("single"),
                                                     each("width").Below(INT32_MAX), each("value_bytes")});
    if (kind == Encoding::kVocabulary) {
      auto& shared = vocabularies[each("vocabulary")];
      read.vocabulary = shared = shared ? shared : each("vocabulary").Map();
    }
    Expect(kind == Encoding::kText ? read.value_bytes == 1 && !read.width : read.value_bytes <= 8 && __builtin_popcount(read.value_bytes) == 1, "an encoding has the wrong size");
    Expect(kind != Encoding::kScaled || read.numbers.empty() || read.numbers.size() == 2 * read.width, "a number lacks its moments");
  }
  return encodings;
}

class ColumnEncoder {
 public:
  // Encodes each distinct value or, for scaled numbers, each item. Returns false if a number is too large for the model.
  bool Encode(const Encoding& encoding, const ExtractedColumn& column, std::vector<uint64_t>* out) {
    if (encoding.kind == Encoding::kText) return true;
    if (encoding.kind == Encoding::kScaled) return Scale(encoding, column, out);
    out->resize(column.values);
    if (encoding.kind == Encoding::kVocabulary) return LookUp(encoding, column, out->data()), true;
    for (size_t code = 0; code < column.values; ++code) {
      const uint64_t value = column.Value(code);
      const double number = NumberOf(value);
      (*out)[code] = encoding.kind == Encoding::kKeys     ? value
                     : encoding.kind == Encoding::kHashed ? Hashed(value, encoding.hashed_rows)
                     : encoding.kind == Encoding::kNumber ? FloatBits(number)
                                                          : BucketOf(encoding.numbers, number);
    }
    return true;
  }

  static uint64_t IdOf(const Encoding& vocabulary, uint64_t key) {
    const int64_t row = vocabulary.vocabulary->Find(key);
    return row < 0 ? Hashed(key, vocabulary.hashed_rows) : row + 1 + vocabulary.hashed_rows;
  }

  size_t looked_up = 0, unseen = 0;  // how many values were looked up in a vocabulary, and how many it lacked

 private:
  static constexpr float kLargestInput = 1e15f;

  static uint64_t FloatBits(float number) {
    uint32_t bits;
    std::memcpy(&bits, &number, sizeof bits);
    return bits;
  }

  static uint64_t Hashed(uint64_t key, uint64_t rows) { return key == kMissingKey ? 0 : 1 + (rows > 1 ? Mix(key) % rows : 0); }

  void LookUp(const Encoding& encoding, const ExtractedColumn& column, uint64_t* ids) {
    const uint64_t unknown_rows = encoding.hashed_rows;
    encoding.vocabulary->Find(static_cast<const uint64_t*>(column.value_data), column.values, reinterpret_cast<int64_t*>(ids));
    // Each value's share of the two counts is packed into one word, so that one sum over the items gives both.
    std::vector<uint64_t>& shares = shares_;
    shares.resize(column.values);
    for (size_t code = 0; code < column.values; ++code) {
      const uint64_t hashed = Hashed(column.Value(code), unknown_rows), absent = -uint64_t{ids[code] == UINT64_MAX};
      ids[code] = (hashed & absent) | ((ids[code] + 1 + unknown_rows) & ~absent);
      shares[code] = (ids[code] != 0) * (1 + (absent << 63 >> 31));
    }
    column.WithCodes([&](auto code_of) {
      uint64_t sum = 0;
      for (size_t item = 0; item < column.items; ++item) sum += shares[code_of(item)];
      looked_up += sum & UINT32_MAX, unseen += sum >> 32;
    });
  }

  bool Scale(const Encoding& encoding, const ExtractedColumn& column, std::vector<uint64_t>* out) {
    std::vector<double>& numbers = numbers_;
    numbers.resize(column.values);
    for (size_t code = 0; code < column.values; ++code) {
      const double number = NumberOf(column.Value(code));
      const double size = !encoding.log ? number : encoding.single ? std::log1p(std::abs(static_cast<float>(number))) : std::log1p(std::abs(number));
      numbers[code] = std::copysign(size, number);
    }
    out->resize(column.items);
    bool in_range = true;
    column.WithCodes([&](auto code_of) {
      for (size_t item = 0, place = 0; item < column.items; ++item, place = place + 1 == encoding.width ? 0 : place + 1) {
        double number = numbers[code_of(item)];
        if (!encoding.numbers.empty()) number = (number - encoding.numbers[place]) / encoding.numbers[encoding.width + place];
        in_range &= !(std::abs(static_cast<float>(number)) > kLargestInput);
        (*out)[item] = std::isnan(number) ? 0 : FloatBits(number);
      }
    });
    return in_range;
  }

  std::vector<uint64_t> shares_;
  std::vector<double> numbers_;
};

class RecordEncoder : public ColumnEncoder {
 public:
  RecordEncoder(const std::vector<Encoding>& encodings, const Extracted& examples)
      : offsets(examples.rows + 1), encodings_(encodings), rows_(examples.rows) {
    size_t fixed_bytes = 0;
    for (size_t number = 0; number < encodings.size(); ++number) {
      const Encoding& encoding = encodings[number];
      const auto& column = examples.Column(number, encoding.width, encoding.kind == Encoding::kText ? 1 : sizeof(uint64_t));
      columns_.push_back(&column);
      fixed_bytes += encoding.width * encoding.value_bytes;
      for (size_t row = 0; row < rows_ && column.ragged; ++row) {
        const size_t count = column.offsets[row + 1] - column.offsets[row];
        offsets[row + 1] += (count < kLongCount ? 1 : kMaxCountBytes) + count * encoding.value_bytes;
      }
    }
    for (size_t row = 0; row < rows_; ++row) offsets[row + 1] += offsets[row] + fixed_bytes;
  }

  // Writes the records to `out`, which has room for `offsets.back()` bytes. Returns false if a number is too large for
  // the model.
  bool Write(uint8_t* out) {
    std::vector<std::vector<uint64_t>> encoded(columns_.size());
    for (size_t number = 0; number < columns_.size(); ++number) {
      if (!Encode(encodings_[number], *columns_[number], &encoded[number])) return false;
    }
    // It writes a few rows at a time, whose records stay in the first-level cache while each column is written.
    const size_t step = std::clamp<size_t>(16384 * rows_ / (offsets.back() + 1), 16, kMostRows);
    uint8_t* cursors[kMostRows];
    for (size_t first = 0; first < rows_; first += step) {
      const size_t count = std::min(step, rows_ - first);
      for (size_t row = 0; row < count; ++row) cursors[row] = out + offsets[first + row];
      size_t written = 0;  // the bytes that every row has written beyond its cursor
      for (size_t number = 0; number < columns_.size(); ++number) {
        const Tile tile{encodings_[number], *columns_[number], encoded[number].data(), first, count, cursors};
        written = tile.encoding.kind == Encoding::kText
                      ? tile.WriteText(written)
                      : WithUnsigned(tile.encoding.value_bytes, [&](auto value) { return tile.Write<decltype(value)>(written); });
      }
    }
    return true;
  }

  std::vector<int64_t> offsets;

 private:
  static constexpr size_t kMostRows = 256;

  struct Tile {
    const Encoding& encoding;
    const ExtractedColumn& column;
    const uint64_t* values;
    size_t first, count;
    uint8_t** cursors;

    template <typename Stored>
    size_t Write(size_t written) const {
      const auto write = [&](auto code_of) {
        const size_t width = encoding.width, begin = first, rows = count;
        uint8_t** const at = cursors;
        const auto put = [code_of, from = values](uint8_t* to, size_t item) {
          const Stored value = static_cast<Stored>(from[code_of(item)]);
          std::memcpy(to, &value, sizeof value);
          return to + sizeof value;
        };
        if (width == 1) {
          for (size_t row = 0; row < rows; ++row) put(at[row] + written, begin + row);
          written += sizeof(Stored);
          return;
        }
        for (size_t row = 0; row < rows; ++row) {
          size_t item = width ? (begin + row) * width : column.offsets[begin + row];
          const size_t end = width ? item + width : column.offsets[begin + row + 1];
          uint8_t* to = width ? at[row] + written : WriteCount(at[row] + written, end - item);
          while (item < end) to = put(to, item++);
          at[row] = to;
        }
        written = 0;
      };
      // Scaling depends on an item's place in its example, so its values have been written out one by one.
      encoding.kind == Encoding::kScaled ? write([](size_t item) { return item; }) : column.WithCodes(write);
      return written;
    }

    size_t WriteText(size_t written) const {
      Extracted::Require(column.code_bytes == 0);
      for (size_t row = 0; row < count; ++row) {
        const size_t start = column.offsets[first + row], size = column.offsets[first + row + 1] - start;
        const uint8_t* text = static_cast<const uint8_t*>(column.value_data) + start;
        cursors[row] = std::copy_n(text, size, WriteCount(cursors[row] + written, size));
      }
      return 0;
    }
  };

  const std::vector<Encoding>& encodings_;
  std::vector<const ExtractedColumn*> columns_;
  const size_t rows_;
};

}  // namespace slotgraph
