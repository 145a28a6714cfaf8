// Converts between one cell for each row and a list of cells. A function returns false if a row has the wrong number
// of cells, or all of them have over `most`. Reference: executor/data/features/plan/cells.py.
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
bool Split(const Cells& cells, std::string_view separator, int version, size_t most, Cells* lists);

// Splits text such as tag:0.5 into ids and weights, at their last separator. An item without one has the weight 1.
void SplitWeights(const Cells& items, std::string_view separator, Cells* ids, Cells* weights);

// Gathers these rows of a column. Row -1 gives a missing value.
bool TakeRows(const Cells& table, const std::vector<int64_t>& rows, size_t most, Cells* taken);

// Splits each row's texts into lower-case words. The lists point into `lowered`.
bool Words(const Cells& texts, bool null_words, size_t most, std::string* lowered, Cells* lists);

}  // namespace slotgraph
