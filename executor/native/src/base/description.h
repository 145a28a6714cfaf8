// Reads what executor/native/description.py writes: a JSON document that refers to arrays by number. It may come from
// a file, so every access is checked.
#pragma once

#include <yyjson.h>

#include <memory>
#include <optional>
#include <type_traits>
#include <vector>

#include "base/failure.h"
#include "base/id_map.h"

namespace slotgraph {

template <typename T>
struct Span {
  const T* data = nullptr;
  size_t size = 0;

  const T* begin() const { return data; }
  const T* end() const { return data + size; }
  const T& operator[](size_t at) const { return data[at]; }
};

struct Blob {
  const void* data;
  size_t bytes;
  const IdMap* map = nullptr;  // for an array of keys, their map, if the caller has one already
};

using JsonDocument = std::unique_ptr<yyjson_doc, void (*)(yyjson_doc*)>;

// Parses JSON, with the NaN and Infinity that Python writes. An integer beyond 64 bits stays text.
inline JsonDocument ParseJson(std::string_view text, Failure::Kind kind) {
  yyjson_read_err error;
  constexpr yyjson_read_flag kFlags = YYJSON_READ_ALLOW_INF_AND_NAN | YYJSON_READ_BIGNUM_AS_RAW;
  JsonDocument document(yyjson_read_opts(const_cast<char*>(text.data()), text.size(), kFlags, nullptr, &error), yyjson_doc_free);
  if (!document) throw Failure(kind, "the JSON cannot be read at byte " + std::to_string(error.pos) + ": " + error.msg);
  return document;
}

// One value of a description. It converts to whichever type it is assigned to.
class Part {
 public:
  Part(yyjson_val* value, const std::vector<Blob>* blobs) : value_(value), blobs_(blobs) {}

  bool is_null() const { return !value_ || yyjson_is_null(value_); }
  Part operator()(const char* key) const { return {yyjson_obj_get(value_, key), blobs_}; }

  template <typename T>
  T As() const {
    if constexpr (std::is_same_v<T, Part>) {
      return *this;
    } else if constexpr (std::is_same_v<T, std::string>) {
      Expect(yyjson_is_str(value_), "a text is missing");
      return {yyjson_get_str(value_), yyjson_get_len(value_)};
    } else if constexpr (std::is_same_v<T, bool>) {
      return yyjson_is_true(value_);
    } else if constexpr (std::is_floating_point_v<T>) {
      Expect(yyjson_is_num(value_), "a number is missing");
      return yyjson_get_num(value_);
    } else {
      Expect(std::is_signed_v<T> ? yyjson_is_int(value_) : yyjson_is_uint(value_), "a whole number is missing");
      return static_cast<T>(yyjson_get_uint(value_));
    }
  }

  template <typename T, typename = std::enable_if_t<std::is_arithmetic_v<T> || std::is_same_v<T, std::string>>>
  operator T() const { return As<T>(); }

  // Returns a whole number from 0 to below `count`.
  size_t Below(size_t count) const {
    const auto number = As<uint64_t>();
    Expect(number < count, "a number is out of range");
    return number;
  }

  template <typename T>
  std::optional<T> IfAny() const { return is_null() ? std::nullopt : std::optional(As<T>()); }

  // Returns a list's items. Null is an empty list.
  template <typename T = Part>
  std::vector<T> Items() const {
    Expect(is_null() || yyjson_is_arr(value_), "a list is missing");
    std::vector<T> items;
    size_t at, count;
    yyjson_val* item;
    yyjson_arr_foreach(value_, at, count, item) items.push_back(Part(item, blobs_).As<T>());
    return items;
  }

  // Returns the array that this number refers to. Null is an empty one.
  template <typename T>
  Span<T> Array() const {
    if (is_null()) return {};
    const Blob& blob = (*blobs_)[Below(blobs_->size())];
    Expect(blob.bytes % sizeof(T) == 0 && (!blob.bytes || reinterpret_cast<uintptr_t>(blob.data) % alignof(T) == 0), "an array is cut short");
    return {static_cast<const T*>(blob.data), blob.bytes / sizeof(T)};
  }

  template <typename T>
  Span<T> Array(size_t size) const {
    const Span<T> array = Array<T>();
    Expect(array.size == size, "an array has the wrong size");
    return array;
  }

  // Returns the map from each key of this array to its position.
  std::shared_ptr<const IdMap> Map() const {
    if (const IdMap* ready = (*blobs_)[Below(blobs_->size())].map) return {std::shared_ptr<void>(), ready};
    const Span<uint64_t> keys = Array<uint64_t>();
    std::vector<int64_t> rows(keys.size);
    const auto map = std::make_shared<IdMap>();
    map->Insert(keys.data, keys.size, rows.data());
    return map;
  }

 private:
  yyjson_val* value_;
  const std::vector<Blob>* blobs_;
};

// A parsed description. Whatever is built from it points into its arrays, which the caller keeps alive.
class Description {
 public:
  Description(std::string_view json, std::vector<Blob> blobs) : document_(ParseJson(json, Failure::kBadModel)), blobs_(std::move(blobs)) {}

  Part root() const { return {yyjson_doc_get_root(document_.get()), &blobs_}; }

 private:
  JsonDocument document_;
  std::vector<Blob> blobs_;
};

}  // namespace slotgraph
