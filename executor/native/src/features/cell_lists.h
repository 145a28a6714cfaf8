// Converts between one cell for each row and a list of cells. A function returns false to leave the input to its
// reference, executor/data/features/plan/cells.py. That includes whatever the reference would refuse.
#pragma once

#include <string>
#include <string_view>

#include "features/cells.h"

namespace slotgraph {

std::string_view TrimWhitespace(std::string_view text);

// Turns lists of at most one cell into single cells.
bool Singles(const Cells& lists, Cells* singles);

// Splits cells into lists. It takes delimited text, lists in brackets and, from version 3, lists in braces or
// parentheses. A number becomes a list of one.
bool Split(const Cells& cells, std::string_view separator, int version, Cells* lists);

// Splits items such as tag:0.5 into ids and weights, at their last separator. An item without one has the weight 1.
bool SplitWeights(const Cells& items, std::string_view separator, Cells* ids, Cells* weights);

// Gathers these rows of a column. Row -1 gives a missing value.
void TakeRows(const Cells& table, const std::vector<int64_t>& rows, Cells* taken);

// Splits ASCII text into lower-case runs of letters and digits. The lists point into `lowered`.
bool Words(const Cells& cells, bool null_words, std::string* lowered, Cells* lists);

}  // namespace slotgraph
