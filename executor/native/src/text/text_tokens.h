// Reads one token of text as a whole number, a real number or a key. Reference: executor/data/tokens.py.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace slotgraph {

enum Status : uint8_t { kNumber = 0, kMissing = 1, kOther = 2 };

constexpr double kFloat32Overflow = 0x1.ffffffp127;  // the least double that rounds to infinity

inline bool IsSpace(char c) { return c == ' ' || c == '\t' || c == '\r'; }
inline bool IsDigit(char c) { return static_cast<unsigned char>(c - '0') < 10; }

std::string_view Trim(std::string_view text);

// Returns whether the text is this lower-case word, ignoring case.
bool IsWord(std::string_view text, std::string_view lower);

// Reads digits with an optional sign and `.0`, or true or false. It also fails if the magnitude needs over 64 bits.
bool ReadWhole(std::string_view token, uint64_t* magnitude, bool* negative);

// Reads a decimal number, or true or false. It also fails if the number overflows float32.
bool ReadReal(std::string_view token, double* value);

uint64_t HashText(std::string_view text);

// Rewrites a number such as 1.234,5 as 1234.5. Returns false for any other cell.
bool WithDecimalPoint(std::string_view cell, std::string* pointed);

bool IsMissingCell(std::string_view cell);

// Reads a cell as a number. It may have spaces around it, or be missing.
Status CellNumber(std::string_view cell, double* value);

// Reads a cell as a key. Returns kNumber if the key is the cell's own value, and kOther if it is a hash.
Status CellKey(std::string_view cell, uint64_t* key);

// As CellKey, but each spelling has a key of its own, except that 5.0 is 5. Only a blank cell is missing.
Status WrittenKey(std::string_view cell, uint64_t* key);

}  // namespace slotgraph
