// Turns a request's raw rows into encoded columns, by the feature plan that training ran.
#pragma once

#include "features/encoding.h"
#include "features/extraction.h"
#include "scoring/program/program.h"
#include "scoring/requests/rows.h"

namespace slotgraph {

class RowEncoder {
 public:
  // Without a plan, the rows hold these feeds themselves.
  RowEncoder(Part described, const std::vector<Declared>& feeds);

  // Returns a column for each of `fields`. One that only depends on the context has a single example. A text column
  // holds a byte in each integer. Unless it `explains`, a refusal doesn't say which row it is for.
  std::vector<Column> Encode(const Rows& rows, int64_t most_items, bool explains) const;

  // Returns the number of a field, or -1.
  int64_t Find(std::string_view field) const;

  ColumnNames columns;
  std::vector<std::string> fields;

 private:
  friend class Encoded;

  std::vector<Column> EncodeRange(const Rows& rows, size_t first, size_t count, int64_t most_items, bool explains) const;
  std::vector<Column> ReadFeeds(const Rows& rows) const;

  Plan plan_;
  std::vector<Encoding> encodings_;
  std::vector<Type> types_;
  std::vector<Cells> fixed_;  // each input's one row, for a request that lacks it
  std::vector<Declared> feeds_;
};

}  // namespace slotgraph
