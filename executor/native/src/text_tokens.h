// What one token of text means: a whole number, a real number or a key. Reference: data/tokens.py.
#pragma once

#include <cstdint>
#include <string_view>

namespace slotgraph {

enum Status : uint8_t { kNumber = 0, kMissing = 1, kOther = 2 };

inline bool IsSpace(char c) { return c == ' ' || c == '\t' || c == '\r'; }
inline bool IsDigit(char c) { return static_cast<unsigned char>(c - '0') < 10; }

// Digits with an optional sign and `.0`, or true or false. False also if the magnitude needs over 64 bits.
bool ReadWhole(std::string_view token, uint64_t* magnitude, bool* negative);

// A decimal number, or true or false. False also if it overflows float32.
bool ReadReal(std::string_view token, double* value);

// A cell may have spaces around it, or be missing.
Status CellNumber(std::string_view cell, double* value);

// kNumber if the key is the cell's own value, and kOther if it is a hash.
Status CellKey(std::string_view cell, uint64_t* key);

}  // namespace slotgraph
