// The error that scoring reports to its caller, in C or in Python.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace slotgraph {

struct Failure : std::runtime_error {
  // The values of the C interface's slotgraph_status.
  enum Kind { kBadRows = 1, kBadModel = 2, kTooLarge = 3 };

  Failure(Kind kind, const std::string& message, int64_t row = -1) : std::runtime_error(message), kind(kind), row(row) {}

  Kind kind;
  int64_t row;  // of the request, or -1
};

[[noreturn, gnu::cold, gnu::noinline]] inline void Damaged(const char* what) {
  throw Failure(Failure::kBadModel, std::string("the model is damaged: ") + what);
}

// Checks something that holds for every model that slotgraph writes.
inline void Expect(bool holds, const char* what) {
  if (!holds) Damaged(what);
}

// Quotes text for a message, shortened to about 60 bytes.
inline std::string Quoted(std::string_view text) {
  size_t size = text.size() > 60 ? 57 : text.size();
  while (size && size < text.size() && (text[size] & 0xc0) == 0x80) --size;
  return "'" + std::string(text.substr(0, size)) + (size < text.size() ? "...'" : "'");
}

}  // namespace slotgraph
