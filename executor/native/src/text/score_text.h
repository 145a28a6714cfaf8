// Prints scores. Reference: slotgraph/jobs/scoring/score_text.py.
#pragma once

#include <algorithm>
#include <charconv>
#include <cmath>
#include <string>

namespace slotgraph {

// Returns a line for each row. Each number gets the fewest digits that round-trip, as NumPy prints float32.
inline std::string ScoreLines(const float* scores, size_t rows, size_t width) {
  constexpr size_t kMostBytes = 24;
  std::string text(rows * width * kMostBytes, ' ');
  char* out = text.data();
  for (size_t at = 0; at < rows * width; ++at) {
    const float score = scores[at];
    const bool plain = score == 0 || (std::abs(score) >= 1e-4 && std::abs(score) < 1e6);
    out = std::to_chars(out, out + kMostBytes, score, plain ? std::chars_format::fixed : std::chars_format::scientific).ptr;
    if (plain && score == std::trunc(score)) out = std::copy_n(".0", 2, out);
    *out++ = (at + 1) % width ? '\t' : '\n';
  }
  text.resize(out - text.data());
  return text;
}

}  // namespace slotgraph
