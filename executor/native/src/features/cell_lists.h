// Between one cell a row and a list of them. Each function returns false for what it leaves to its reference,
// data/features/plan/cells.py, which is also what it would refuse.
#pragma once

#include <string>
#include <string_view>

#include "features/cells.h"

namespace slotgraph {

std::string_view TrimWhitespace(std::string_view text);

// From lists of at most one cell.
bool Singles(const Cells& lists, Cells* singles);

// From delimited text, or lists in brackets, and from version 3 in braces or parentheses. A number is a list of one.
bool Split(const Cells& cells, std::string_view separator, int version, Cells* lists);

// Items such as tag:0.5, cut at their last separator. One without it has the weight 1.
bool SplitWeights(const Cells& items, std::string_view separator, Cells* ids, Cells* weights);

// Row -1 is a missing value.
void TakeRows(const Cells& table, const std::vector<int64_t>& rows, Cells* taken);

// The lower-case runs of letters and digits of ASCII text. The lists view `lowered`.
bool Words(const Cells& cells, bool null_words, std::string* lowered, Cells* lists);

}  // namespace slotgraph
