// Matches a request's names with the model's columns, and keeps the columns' rows in step.
#include "scoring/requests/rows.h"

#include "text/unicode.h"

namespace slotgraph {
namespace {

constexpr size_t kMostOtherNames = 2000, kLongestName = 200;

// Counts the bytes that two texts have in common, as Python's difflib does: the longest run, and then on each side of it.
size_t InCommon(std::string_view first, std::string_view second) {
  size_t best = 0, at_first = 0, at_second = 0;
  for (size_t one = 0; one < first.size(); ++one) {
    for (size_t other = 0; other < second.size(); ++other) {
      size_t run = 0;
      while (one + run < first.size() && other + run < second.size() && first[one + run] == second[other + run]) ++run;
      if (run > best) best = run, at_first = one, at_second = other;
    }
  }
  if (!best) return 0;
  return best + InCommon(first.substr(0, at_first), second.substr(0, at_second)) + InCommon(first.substr(at_first + best), second.substr(at_second + best));
}

bool LooksLike(std::string_view given, std::string_view name) {
  const auto is_enough = [&](size_t common) { return 10 * common >= 3 * (given.size() + name.size()); };
  // A struct that is missing as a whole is no misspelling of its fields.
  if (given.size() > kLongestName || name.substr(0, name.rfind('.')) == given) return false;
  return is_enough(std::min(given.size(), name.size())) && is_enough(InCommon(given, name));
}

}  // namespace

ColumnNames::ColumnNames(Part described) : names(described("columns").Items<std::string>()), holds_feeds(described("plan").is_null()) {
  for (const Part need : described("needs").Items()) needs.push_back(static_cast<Need>(need.Below(4)));
  Expect(needs.size() == names.size(), "a column is malformed");
  for (size_t at = 0; at < names.size(); ++at) {
    exact_[names[at]] = at;
    if (const auto [place, is_new] = plain_.emplace(PlainName(names[at]), at); !is_new) place->second = -1;
  }
}

int64_t ColumnNames::Find(std::string_view name, bool* is_exact) const {
  const auto exact = exact_.find(name);
  if ((*is_exact = exact != exact_.end())) return exact->second;
  const auto plain = plain_.find(PlainName(name));
  return plain == plain_.end() ? -1 : plain->second;
}

void RequestColumn::AddSingle(uint64_t word) {
  if (!cells.is_list()) return cells.words.push_back(word);
  if (word) is_single_.resize(rows()), is_single_.push_back(true), cells.words.push_back(word);
  EndList();
}

void RequestColumn::BeginList() {
  if (cells.is_list()) return;
  cells.offsets.assign(1, 0);
  for (const uint64_t word : std::exchange(cells.words, {})) AddSingle(word);
}

void RequestColumn::AddRowOf(const RequestColumn& other, size_t row) {
  const Cells& from = other.cells;
  if (other.IsSingle(row)) return AddSingle(from.CopyTo(cells, from.words[from.Start(row)]));
  if (from.Start(row) == from.Start(row + 1)) return AddSingle(0);
  BeginList();
  for (size_t at = from.Start(row); at < from.Start(row + 1); ++at) cells.words.push_back(from.CopyTo(cells, from.words[at]));
  EndList();
}

void RequestColumn::DropLastRow() {
  const size_t last = rows() - 1;
  cells.words.resize(cells.Start(last));
  if (cells.is_list()) cells.offsets.pop_back();
  is_single_.resize(std::min(is_single_.size(), last));
}

void Rows::Fill(size_t column, size_t rows) {
  const RequestColumn* shared = context_ ? context_->Given(column) : nullptr;
  while (columns[column].rows() < rows) shared ? columns[column].AddRowOf(*shared, 0) : columns[column].AddSingle(0);
}

RequestColumn* Rows::Begin(std::string_view name) {
  bool is_exact = true;
  const size_t likely = successors_.empty() ? next_ : successors_[next_];
  const int64_t at = likely < columns.size() && names.names[likely] == name ? likely : names.Find(name, &is_exact);
  if (at < 0 && others_.size() < kMostOtherNames && !std::count(others_.begin(), others_.end(), name)) others_.emplace_back(name);
  if (at < 0) return nullptr;
  if (size && at != static_cast<int64_t>(likely)) successors_.resize(columns.size() + 1), successors_[next_] = at;
  next_ = at + 1;
  RequestColumn& column = columns[at];
  if (names.needs[at] == ColumnNames::kIgnored || (column.rows() > size && !is_exact)) return nullptr;
  column.rows() > size ? column.DropLastRow() : void(++found_);
  return Fill(at, size), &column;
}

template <typename Has>
void Rows::CheckNames(const std::vector<std::string>& others, Has has, int64_t row) {
  const std::string subject = row < 0 ? "the request" : "it";
  for (const std::string& other : others) {
    std::vector<bool>& is_unlike = compared_[other];
    is_unlike.resize(columns.size());
    for (size_t at = 0; at < columns.size(); ++at) {
      if (names.needs[at] < ColumnNames::kOmissible || has(at) || is_unlike[at] || (is_unlike[at] = !LooksLike(other, names.names[at]))) continue;
      throw Failure(Failure::kBadRows, subject + " has no column " + Quoted(names.names[at]) + "; did you mean " + Quoted(other) + "?", row);
    }
  }
  const size_t first = std::find(names.needs.begin(), names.needs.end(), ColumnNames::kNeeded) - names.needs.begin();
  for (size_t at = 0; at < columns.size(); ++at) {
    if (has(at)) return;
  }
  if (first < columns.size()) throw Failure(Failure::kBadRows, subject + " has no column " + Quoted(names.names[first]) + ", nor any other that the model reads", row);
}

void Rows::EndRow() {
  if (!context_ && !is_context) {
    if (!found_ || (!others_.empty() && found_ < columns.size())) CheckNames(others_, [&](size_t at) { return columns[at].rows() > size; }, size);
    others_.clear();
  }
  ++size, next_ = found_ = 0;
}

Cells* Rows::Whole(std::string_view name) {
  const size_t rows = std::exchange(size, 0);
  RequestColumn* column = Begin(name);
  size = rows;
  return column ? &(*column = {}).cells : nullptr;
}

void Rows::Finish(bool is_table) {
  if (is_context && size != 1) throw Failure(Failure::kBadRows, "the context must be one row, not " + std::to_string(size));
  if (size >= INT32_MAX) throw Failure(Failure::kTooLarge, "a request has fewer than 2**31 rows");
  for (size_t at = 0; at < columns.size(); ++at) {
    if (columns[at].rows()) Fill(at, size);
  }
  if (is_context || !size || !(is_table || context_)) return;
  if (context_) others_.insert(others_.end(), context_->others_.begin(), context_->others_.end());
  CheckNames(others_, [&](size_t at) { return Given(at) != nullptr; }, -1);
  for (size_t at = 0; at < columns.size() && !context_; ++at) {
    if (names.needs[at] == ColumnNames::kNeeded && !Given(at)) throw Failure(Failure::kBadRows, "the table has no column " + Quoted(names.names[at]));
  }
}

const RequestColumn* Rows::Given(size_t column) const {
  return columns[column].rows() ? &columns[column] : context_ ? context_->Given(column) : nullptr;
}

}  // namespace slotgraph
