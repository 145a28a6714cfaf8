// Normalises and tokenises text outside ASCII. Reference: executor/data/features/plan/cells.py and data/rows.py.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace slotgraph {

inline bool IsAscii(std::string_view text) {
  uint8_t bits = 0;
  for (const char c : text) bits |= c;
  return bits < 0x80;
}

bool IsUtf8(std::string_view text);

// The other functions read a byte that is not UTF-8 as U+FFFD.
std::string AsUtf8(std::string_view text);

// Composes accents (NFC), makes no-break spaces plain and drops zero-width ones. The result may lie in `room`.
std::string_view Composed(std::string_view text, std::string* room);

// Returns the text in NFKC, in which full-width digits, say, are ordinary ones.
std::string Compatible(std::string_view text);

std::string Lowered(std::string_view text);

// Returns a column's name as it is matched: case is ignored, and spaces and underscores are the same.
std::string PlainName(std::string_view name);

// Appends lower-case runs of letters and digits, or single characters of unspaced scripts, with spaces between them.
void AppendWords(std::string_view text, std::string* words);

}  // namespace slotgraph
