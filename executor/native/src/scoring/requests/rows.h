// Collects a request's raw cells under the model's columns. Reference: executor/data/python/typed_parts.py.
#pragma once

#include <map>
#include <unordered_map>
#include <utility>

#include "base/description.h"
#include "features/cell_sources.h"

namespace slotgraph {

// The columns that a model reads, in the order of its feature plan's inputs.
class ColumnNames {
 public:
  // A table may lack an omissible column, but not misspell it.
  enum Need { kIgnored, kOptional, kOmissible, kNeeded };

  explicit ColumnNames(Part described);
  ColumnNames(const ColumnNames&) = delete;

  // Returns the column that has this name, or else the only one with another spelling of it, or -1.
  int64_t Find(std::string_view name, bool* is_exact) const;

  std::vector<std::string> names;
  std::vector<Need> needs;
  bool holds_feeds;  // the model has no features, and a value may be a list of lists

 private:
  std::unordered_map<std::string_view, int64_t> exact_;
  std::unordered_map<std::string, int64_t> plain_;
};

// One column of a request. Some of its rows may hold single values, and others lists.
class RequestColumn {
 public:
  Cells cells;

  size_t rows() const { return cells.rows(); }
  bool IsSingle(size_t row) const { return !cells.is_list() || (row < is_single_.size() && is_single_[row]); }

  void AddSingle(uint64_t word);
  void BeginList();  // then append the items' words to `cells`
  void EndList() { cells.offsets.push_back(cells.words.size()); }
  void AddRowOf(const RequestColumn& other, size_t row);
  void DropLastRow();

  // Returns whether the rows have both lists and single values, which the feature plan can't read together.
  bool is_mixed() const { return std::count(is_single_.begin(), is_single_.end(), true); }

 private:
  std::vector<bool> is_single_;  // for the rows of a column of lists
};

class Rows {
 public:
  // A row gets what it leaves out from the `context`, which has one row and must outlive these.
  explicit Rows(const ColumnNames& names, const Rows* context = nullptr) : names(names), columns(names.names.size()), context_(context) {}

  // Returns the column to which the current row's value of this name is to be added, or null if none reads it.
  RequestColumn* Begin(std::string_view name);
  void EndRow();

  // Returns the column to fill with all the rows' values of this name, or null if none reads it.
  Cells* Whole(std::string_view name);

  // Completes the columns, and refuses names that look misspelt. Unless it ranks, a table must have every column.
  void Finish(bool is_table);

  // Returns the column with a row for each example, or with one that they share, or else null.
  const RequestColumn* Given(size_t column) const;
  bool IsFromContext(size_t column) const { return context_ && !columns[column].rows() && Given(column); }
  bool has_context() const { return context_; }

  const ColumnNames& names;
  std::vector<RequestColumn> columns;
  size_t size = 0;
  bool is_context = false;

 private:
  void Fill(size_t column, size_t rows);
  template <typename Has>
  void CheckNames(const std::vector<std::string>& others, Has has, int64_t row);

  const Rows* context_;
  size_t next_ = 0, found_ = 0;      // in the current row: the place after its last column, and how many it has
  std::vector<size_t> successors_;   // for each such place, the column that came next. Rows tend to have one order
  std::vector<std::string> others_;  // the names that no column has
  std::map<std::string, std::vector<bool>> compared_;  // the columns that each such name is known to be unlike
};

// Reads a JSON object, or a list of them. The rows point into the result.
JsonDocument ReadJsonRows(std::string_view text, Rows* rows);

// Reads a struct array or a record batch. A struct's fields are named `name.field`.
void ReadArrowRows(const ArrowSchema& schema, const ArrowArray& array, Rows* rows);

}  // namespace slotgraph
