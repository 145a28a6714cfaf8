// Runs the feature plan's extraction steps, which turn columns of cells into keys and numbers.
#include "features/extraction.h"

#include <cmath>
#include <list>

#include "base/mix.h"
#include "features/cell_lists.h"
#include "features/cell_reader.h"

namespace slotgraph {
namespace {

constexpr double kLargestInput = 1e15;
constexpr char kNullWord[] = "null";
constexpr char kNotAKey[] = "is not an id that this feature takes";
constexpr char kNotANumber[] = "is not a number that fits float32";
constexpr char kNotALabel[] = "is not a label";

// Returns whether the text is a threshold such as <=50, as some classes are spelt.
bool IsThreshold(std::string_view text) {
  double number;
  text = TrimWhitespace(text);
  return text.size() > 1 && (text[0] == '<' || text[0] == '>') && ReadReal(TrimWhitespace(text.substr(1 + (text[1] == '='))), &number);
}

class Extraction {
 public:
  Extraction(const Plan& plan, std::vector<const Cells*> inputs, Source source, ColumnSink* out)
      : plan_(plan), inputs_(std::move(inputs)), is_joined_(inputs_.size()), source_(source), out_(out), reader_(plan.version) {}

  bool Run(const Step& step) {
    made_.clear();
    rows_ = 1;
    for (const size_t input : step.inputs) rows_ = rows_ == 1 ? inputs_[input]->rows() : rows_;
    switch (step.kind) {
      case Step::kJoin: return Join(step);
      case Step::kCross: return Cross(step);
      case Step::kSequence: return Sequence(step);
      case Step::kText: return Text(step);
      case Step::kExampleId: return ExampleId(step);
      default: return step.kind == Step::kNumbers && step.size > 1 ? Vector(step) : OneValue(step);
    }
  }

  Refusal refusal = {};

 private:
  // A feature's ids, kept for the cross that follows.
  struct Part {
    Coded ids;
    std::vector<uint32_t> offsets;

    size_t rows() const { return offsets.empty() ? ids.codes.size() : offsets.size() - 1; }
  };

  bool Refuse(std::string why) { return refusal.why = std::move(why), false; }
  bool Refuse(const Cell& cell, std::string_view why) {
    const std::string_view text = Trim(reader_.AsWritten(cell));
    return Refuse(": " + (text.empty() ? "an empty value" : Quoted(text)) + " " + std::string(why));
  }
  bool TooMany() { return refusal.is_too_large = true, Refuse(" has more items than the limit allows"); }

  // Returns an input column with the step's rows, and sets the reader up for it until the next call. This function and
  // those that follow it return null for a column that is refused.
  const Cells* Input(size_t input) {
    refusal.input = input;
    reader_.decimal_comma = source_.decimal_comma && !is_joined_[input];
    reader_.null_words = plan_.version < 3 || (plan_.null_words && !is_joined_[input]);
    reader_.notation = plan_.notations[input];
    if (inputs_[input]->rows() == rows_) return inputs_[input];
    return TakeRows(*inputs_[input], std::vector<int64_t>(rows_), source_.most_total, &made_.emplace_back()) || TooMany() ? &made_.back() : nullptr;
  }

  const Cells* SinglesOf(size_t input) {
    const Cells* cells = Input(input);
    if (!cells || !cells->is_list()) return cells;
    return Singles(*cells, &made_.emplace_back()) || Refuse(" has several values, where one is expected") ? &made_.back() : nullptr;
  }

  // Returns the cells with their accents composed and, if asked, their numbers printed.
  const Cells* Spelt(const Cells* cells, bool numbers_too) {
    Cells* changed = nullptr;
    for (size_t at = 0; cells && at < cells->words.size(); ++at) {
      const Cell cell = cells->Read(cells->words[at]);
      if (cell.kind == Cell::kText ? IsAscii(cell.text) : !numbers_too) continue;
      const std::string printed = cell.kind == Cell::kText ? "" : Printed(cell);
      const std::string_view text = cell.kind == Cell::kText ? reader_.Spelt(cell) : printed;
      if (text.data() == cell.text.data()) continue;
      if (!changed) changed = &made_.emplace_back(*cells);
      changed->words[at] = changed->KeptWord(text);
    }
    return changed ? changed : cells;
  }

  // Prints a number as the reference does. That is as Arrow does or, from version 3 and where Arrow would use an
  // exponent, as Python does.
  std::string Printed(const Cell& cell) {
    double number = cell.is_whole() ? std::copysign(cell.magnitude, -cell.negative) : cell.real;
    if (cell.kind == Cell::kInteger || !number || std::isinf(number)) return std::string(reader_.AsWritten(cell));
    char digits[48];
    if (cell.kind == Cell::kFloat32) ReadReal({digits, static_cast<size_t>(std::to_chars(digits, std::end(digits), static_cast<float>(number)).ptr - digits)}, &number);
    const double size = std::abs(number);
    const bool is_fixed = plan_.version > 2 ? size >= 1e-4 && size < 1e16 : size >= 1e-6 && size < 1e10;
    std::string text(digits, std::to_chars(digits, std::end(digits), number, is_fixed ? std::chars_format::fixed : std::chars_format::scientific).ptr);
    if (const size_t at = text.find("e-0"); plan_.version < 3 && at != text.npos) text.erase(at + 2, 1);
    return is_fixed && size >= 1e10 && size == std::trunc(size) ? text + ".0" : text;
  }

  const Cells* Listed(const Cells* cells, std::string_view separator) {
    if (!cells || cells->is_list()) return cells;
    cells = Spelt(cells, false);
    return Split(*cells, separator, plan_.version, source_.most_total, &made_.emplace_back()) || TooMany() ? &made_.back() : nullptr;
  }

  // In a column of numbers, the reference takes a missing one for a list of one. That matters if items are `counted`.
  const Cells* ListsOf(size_t input, const Step& step, bool counted) {
    const Cells* cells = Input(input);
    if (cells && counted && !cells->is_list() && cells->has_numbers && std::count(cells->words.begin(), cells->words.end(), 0)) {
      return Refuse(" lacks a value"), nullptr;
    }
    cells = Listed(cells, step.separator);
    return cells && WithinLimit(*cells) ? cells : nullptr;
  }

  const Cells* WithoutMissing(const Cells* cells) { return Without(cells, plan_.missing, false); }

  const Cells* Without(const Cells* cells, const std::vector<uint64_t>& keys, bool by_value) {
    if (!cells || keys.empty()) return cells;
    Cells& kept = made_.emplace_back(*cells);
    for (uint64_t& word : kept.words) {
      uint64_t key;
      reader_.AnyKey(kept.Read(word), by_value, false, &key);
      if (std::count(keys.begin(), keys.end(), key)) word = 0;
    }
    return &kept;
  }

  void Emit(const Step& step, Coded& column, const std::vector<uint32_t>& offsets = {}) {
    step.is_part ? parts_.push_back({std::move(column), offsets}) : out_->Add(column, offsets);
  }

  bool WithinLimit(const Cells& lists) {
    const auto too_long = [&](uint32_t start, uint32_t end) { return end - start > source_.most_items; };
    return std::adjacent_find(lists.offsets.begin(), lists.offsets.end(), too_long) == lists.offsets.end() || TooMany();
  }

  // Dictionary-encodes a column, and calls `read(cell, &value)` once for each distinct word. If that returns false, the
  // cell is refused, for the reason that it gave or else for `why`.
  template <typename Read>
  bool Code(const Cells* cells, Coded* column, const char* why, Read read) {
    if (!cells) return false;
    column->Assign(cells->words);
    for (uint64_t& value : column->values) {
      const uint64_t word = value;
      if (!read(cells->Read(word), &value)) return refusal.why.empty() && Refuse(cells->Read(word), why);
    }
    if (cells->has_long_cells()) MergeEqualValues(column);  // equal long cells have different words
    return true;
  }

  static void MergeEqualValues(Coded* column) {
    if (column->values.size() < 2) return;
    Coded distinct(column->values);
    for (uint32_t& code : column->codes) code = distinct.codes[code];
    column->values = std::move(distinct.values);
  }

  bool Keys(const Cells* cells, const Step& step, Coded* column) {
    return Code(cells, column, kNotAKey, [&](const Cell& cell, uint64_t* key) {
      if (cell.may_be_rounded()) return Refuse(cell, "is an id that a float may have rounded; keep ids as integers or text");
      if (!reader_.Key(cell, step.last_raw.has_value(), source_.only_ids || step.last_raw, key)) return false;
      return !step.last_raw || *key <= *step.last_raw || *key == kMissingKey;
    });
  }

  // Reads numbers, rounded to float32. `accept(number)` checks each one, and may change it.
  template <typename Accept>
  bool Numbers(const Cells* cells, Coded* column, const char* why, Accept accept) {
    return Code(cells, column, why, [&](const Cell& cell, uint64_t* bits) {
      double number;
      if (!reader_.Number(cell, &number) || !accept(number)) return false;
      return *bits = BitsOf(static_cast<float>(number)), true;
    });
  }

  bool Amounts(const Cells* cells, const Step& step, Coded* column) {
    return Code(Without(cells, step.keys, true), column, kNotANumber, [&](const Cell& cell, uint64_t* value) {
      double number;
      return reader_.Amount(cell, &number) && (*value = step.is_part ? BucketOf(step.numbers, number) : BitsOf(number), true);
    });
  }

  bool OneValue(const Step& step) {
    if (!OneValue(SinglesOf(step.inputs[0]), step, &column_)) return false;
    Emit(step, column_);
    return true;
  }

  bool OneValue(const Cells* cells, const Step& step, Coded* column) {
    switch (step.kind) {
      case Step::kNumbers: return Amounts(cells, step, column);
      case Step::kNumberLabel: return Numbers(cells, column, kNotALabel, [&](double number) { return step.may_lack || !std::isnan(number); });
      case Step::kSampleWeight: return Numbers(cells, column, "is not a sample weight", [](double number) { return number >= 0; });
      case Step::kClassLabel: return ClassLabels(cells, step, column);
      case Step::kBinaryLabel: return BinaryLabels(cells, step, column);
      case Step::kPositiveLabel: return PositiveLabels(cells, step, column);
      case Step::kTimePart: return Times(WithoutMissing(cells), step, column);
      case Step::kTime:
      case Step::kNanoseconds: return Times(cells, step, column);
      default: return OneKey(step.kind == Step::kCategory ? WithoutMissing(cells) : cells, step, column);
    }
  }

  bool OneKey(const Cells* cells, const Step& step, Coded* column) {
    if (!Keys(cells, step, column)) return false;
    for (uint64_t& key : column->values) {
      if (key != kMissingKey) continue;
      if (step.kind == Step::kGroup || (step.last_raw && step.keys.empty())) return Refuse(" lacks a value");
      if (!step.keys.empty()) key = step.keys[0];
    }
    return true;
  }

  bool ReadTime(const Cell& cell, const Step& step, Moment* moment) {
    if (reader_.Time(cell, step.pattern, moment)) return true;
    return Refuse(cell, "is not a time in " + (step.pattern.empty() ? "ISO 8601 or Unix time" : "the format " + step.pattern));
  }

  bool Times(const Cells* cells, const Step& step, Coded* column) {
    const bool read = Code(cells, column, "is not a time", [&](const Cell& cell, uint64_t* value) {
      Moment moment;
      if (!ReadTime(cell, step, &moment)) return false;
      const double seconds = moment.seconds;
      if (std::isnan(seconds) && step.may_lack) return *value = BitsOf(NAN), true;
      if (std::isnan(seconds)) return *value = kMissingKey, step.kind == Step::kTimePart;
      if (step.kind == Step::kTime) return *value = BitsOf(seconds), true;
      if (step.kind == Step::kNanoseconds) {
        if (!moment.nanoseconds) return false;
        return *value = BitsOf(static_cast<double>(*moment.nanoseconds - 1000000000 * static_cast<__int128>(std::floor(seconds)))), true;
      }
      const bool has_zone = !step.zone.offsets.empty();
      *value = PartOf(has_zone && !moment.is_local ? step.zone.Local(seconds) : seconds, static_cast<TimePart>(step.size));
      if (has_zone || reader_.notation != (moment.is_local ? Notation::kOffsetTime : Notation::kLocalTime)) return true;
      return Refuse(cell, moment.is_local ? "has no offset, but training's times had one; add it"
                                          : "is a Unix time or has an offset, but training's times were local; give the local time");
    });
    if (read) MergeEqualValues(column);
    return read;
  }

  bool BinaryLabels(const Cells* cells, const Step& step, Coded* column) {
    bool has_zero = false, has_minus_one = false;
    return Code(cells, column, kNotALabel, [&](const Cell& cell, uint64_t* bits) {
      double number;
      if (!reader_.Number(reader_.PlainLabel(cell), &number)) return false;
      if (std::isnan(number)) return *bits = BitsOf(NAN), step.may_lack;
      has_zero |= number == 0, has_minus_one |= number == -1;
      *bits = BitsOf(number == 1);
      return (number == 0 || std::abs(number) == 1) && !(has_zero && has_minus_one);
    });
  }

  bool PositiveLabels(const Cells* cells, const Step& step, Coded* column) {
    return Code(cells, column, kNotALabel, [&](const Cell& cell, uint64_t* bits) {
      const Cell plain = reader_.PlainLabel(cell);
      uint64_t key;
      double number = NAN;
      if (!reader_.Key(plain, true, source_.only_ids, &key)) return false;
      // Without thresholds, a word such as None can be a label.
      if (key == kMissingKey && step.numbers.empty() && !reader_.Key(plain, false, source_.only_ids, &key)) return false;
      if (key == kMissingKey) return *bits = BitsOf(NAN), step.may_lack;
      bool positive = std::count(step.keys.begin(), step.keys.end(), key);
      if (!positive && !step.numbers.empty() && !reader_.Number(plain, &number)) return *bits = BitsOf(0), IsThreshold(cell.text);
      for (size_t at = 0; at + 1 < step.numbers.size(); at += 2) positive |= step.numbers[at] <= number && number <= step.numbers[at + 1];
      return *bits = BitsOf(positive), true;
    });
  }

  bool ClassLabels(const Cells* cells, const Step& step, Coded* column) {
    return !source_.only_ids && Code(cells, column, "is not one of the label's classes", [&](const Cell& cell, uint64_t* bits) {
      uint64_t key;
      if (!reader_.Key(cell, false, false, &key)) return false;
      const auto found = std::find(step.keys.begin(), step.keys.end(), key);
      return *bits = BitsOf(found - step.keys.begin()), found != step.keys.end();
    });
  }

  // Finds each example's row of the joined table, or -1. The step's first `size` inputs are the key.
  bool JoinedRows(const Step& step, Coded* keys, std::vector<int64_t>* rows) {
    if (!Keys(SinglesOf(step.inputs[0]), step, keys)) return false;
    for (size_t at = 1; at < step.size; ++at) {
      Coded part;
      if (!Keys(SinglesOf(step.inputs[at]), step, &part)) return false;
      std::vector<uint64_t> both(part.codes.size());
      for (size_t row = 0; row < both.size(); ++row) {
        const uint64_t first = (*keys)[row], second = part[row];
        both[row] = first == kMissingKey || second == kMissingKey ? kMissingKey : Mix(first + 1) ^ second;
      }
      *keys = Coded(both);
    }
    const SideTable& table = *step.table;
    std::vector<int64_t> found(keys->values.size());
    table.rows.Find(keys->values.data(), found.size(), found.data());
    for (const uint32_t code : keys->codes) rows->push_back(found[code]);
    if (table.times.empty()) return true;
    Coded times;
    const auto read_time = [&](const Cell& cell, uint64_t* bits) {
      Moment moment;
      if (!ReadTime(cell, step, &moment)) return false;
      return *bits = BitsOf(!std::isnan(moment.seconds) ? moment.seconds : step.may_lack ? INFINITY : -INFINITY), true;
    };
    if (!Code(SinglesOf(step.inputs[step.size]), &times, "", read_time)) return false;
    for (size_t at = 0; at < rows->size(); ++at) {
      int64_t& row = (*rows)[at];
      if (row < 0) continue;
      const auto first = table.times.begin() + table.starts[row], last = table.times.begin() + table.starts[row + 1];
      const auto after = std::upper_bound(first, last, NumberOf(times[at]));
      row = after == first ? -1 : after - 1 - table.times.begin();
    }
    return true;
  }

  bool Join(const Step& step) {
    Coded keys;
    std::vector<int64_t> rows;
    if (!JoinedRows(step, &keys, &rows)) return false;
    const size_t width = step.table->columns.size(), first = step.inputs.size() - width;
    std::vector<uint32_t> given(rows.size());  // how many of the table's columns each row has values for
    for (size_t at = first; at < step.inputs.size(); ++at) {
      const size_t input = refusal.input = step.inputs[at];
      if (!TakeRows(step.table->columns[at - first], rows, source_.most_total, &joined_.emplace_back())) return TooMany();
      if (plan_.version > 2 && !PreferOwn(input, &given)) return false;
      inputs_[input] = &joined_.back(), is_joined_[input] = true;
    }
    std::vector<uint64_t> unmatched(rows.size());
    for (size_t row = 0; row < rows.size(); ++row) {
      unmatched[row] = BitsOf(rows[row] < 0 && keys[row] != kMissingKey && (!given[row] || given[row] < width));
    }
    out_->Add(Coded(unmatched), {});
    joined_.splice(joined_.begin(), made_);
    return true;
  }

  // Replaces the values that were joined last with those that the rows have themselves.
  bool PreferOwn(size_t input, std::vector<uint32_t>* given) {
    const std::vector<uint64_t>& words = inputs_[input]->words;
    if (!inputs_[input]->is_list() && std::count(words.begin(), words.end(), 0) == static_cast<ptrdiff_t>(words.size())) return true;
    const Cells *own = Input(input), *joined = &joined_.back();
    if (!own || reader_.decimal_comma) return false;
    std::vector<bool> is_given(rows_);
    for (size_t row = 0; row < rows_; ++row) {
      uint64_t key = own->Start(row) < own->Start(row + 1) ? 0 : kMissingKey;
      if (!own->is_list()) reader_.AnyKey(own->Read(own->words[row]), false, false, &key);
      (*given)[row] += is_given[row] = key != kMissingKey;
    }
    if (std::count(is_given.begin(), is_given.end(), true) == 0) return true;
    if (own->is_list() != joined->is_list() && !((own = Listed(own, SeparatorOf(input))) && (joined = Listed(joined, SeparatorOf(input))))) return false;
    Cells& both = joined_.emplace_back();
    both.offsets.assign(own->is_list(), 0);
    for (size_t row = 0; row < rows_; ++row) {
      const Cells& from = is_given[row] ? *own : *joined;
      for (size_t at = from.Start(row); at < from.Start(row + 1); ++at) both.words.push_back(from.CopyTo(both, from.words[at]));
      if (own->is_list()) both.offsets.push_back(both.words.size());
    }
    return true;
  }

  std::string_view SeparatorOf(size_t input) const {
    for (const Step& step : plan_.steps) {
      const bool splits = step.kind == Step::kSequence || (step.kind == Step::kNumbers && step.size > 1);
      if (splits && std::count(step.inputs.begin(), step.inputs.end(), input)) return step.separator;
    }
    return "\n";
  }

  bool Vector(const Step& step) {
    const Cells* lists = ListsOf(step.inputs[0], step, true);
    Coded column;
    if (!Amounts(lists, step, &column)) return false;
    if (step.size > source_.most_items || lists->rows() * step.size > INT32_MAX) return TooMany();
    std::vector<uint32_t> codes;
    for (size_t row = 0; row < lists->rows(); ++row) {
      const auto first = column.codes.begin() + lists->offsets[row], last = column.codes.begin() + lists->offsets[row + 1];
      if (first != last && static_cast<size_t>(last - first) != step.size) return Refuse(" has " + std::to_string(last - first) + " values, not " + std::to_string(step.size));
      first == last ? codes.insert(codes.end(), step.size, column.values.size()) : codes.insert(codes.end(), first, last);
    }
    column.values.push_back(BitsOf(NAN));
    column.codes = std::move(codes);
    out_->Add(column, {});
    return true;
  }

  // Hashes every combination of the parts' values, with the first part changing slowest.
  bool Cross(const Step& step) {
    std::vector<Part> parts(step.inputs.size());
    for (size_t at = 0; at < parts.size(); ++at) {
      if (!Keys(WithoutMissing(SinglesOf(step.inputs[at])), step, &parts[at].ids)) return false;
    }
    std::move(parts_.begin(), parts_.end(), std::back_inserter(parts));
    parts_.clear();
    std::vector<uint64_t> keys, combined, longer;
    std::vector<uint32_t> offsets{0};
    for (const Part& part : parts) rows_ = rows_ == 1 ? part.rows() : rows_;
    for (size_t example = 0; example < rows_; ++example) {
      combined.assign(1, 0);
      for (const Part& part : parts) {
        const auto& [ids, its_offsets] = part;
        const size_t row = part.rows() == 1 ? 0 : example;
        const size_t first = its_offsets.empty() ? row : its_offsets[row], last = its_offsets.empty() ? row + 1 : its_offsets[row + 1];
        if (combined.size() * (last - first) > source_.most_items) return TooMany();
        longer.clear();
        for (const uint64_t key : combined) {
          for (size_t at = first; at < last; ++at) longer.push_back(Mix(key + 1) ^ ids[at]);
        }
        combined.swap(longer);
      }
      for (const uint64_t key : combined) keys.push_back(Mix(key));
      if (keys.size() > source_.most_total) return TooMany();
      offsets.push_back(keys.size());
    }
    if (std::all_of(parts.begin(), parts.end(), [](const Part& part) { return part.offsets.empty(); })) offsets.clear();
    out_->Add(Coded(keys), offsets);
    return true;
  }

  // Emits lists without their missing ids, cut to the step's size. A sequence keeps its last ids, and a text its first.
  void AddLists(const Step& step, const std::vector<uint32_t>& given, Coded* ids, Coded* weights) {
    std::vector<uint32_t> offsets{0};
    size_t kept = 0;
    for (size_t row = 0; row + 1 < given.size(); ++row) {
      size_t present = 0;
      for (size_t at = given[row]; at < given[row + 1]; ++at) present += (*ids)[at] != kMissingKey;
      const size_t count = step.size ? std::min(step.size, present) : present, end = kept + count;
      size_t skipped = step.kind == Step::kSequence ? present - count : 0;
      for (size_t at = given[row]; kept < end; ++at) {
        if ((*ids)[at] == kMissingKey || (skipped && skipped--)) continue;
        if (weights) weights->codes[kept] = weights->codes[at];
        ids->codes[kept++] = ids->codes[at];
      }
      offsets.push_back(kept);
    }
    for (Coded* column : {ids, weights}) {
      if (!column || (column == weights && step.is_part)) continue;
      column->codes.resize(kept);
      Emit(step, *column, offsets);
    }
  }

  bool Sequence(const Step& step) {
    const bool weighted = step.inputs.size() > 1 || !step.pattern.empty();
    const Cells *lists = ListsOf(step.inputs[0], step, weighted), *given = nullptr;
    if (!step.pattern.empty() && (lists = Spelt(lists, true))) {
      Cells &items = made_.emplace_back(), &own_weights = made_.emplace_back();
      SplitWeights(*lists, step.pattern, &items, &own_weights);
      lists = &items, given = &own_weights;
    }
    Coded ids, weights;
    if (!Keys(WithoutMissing(lists), step, &ids)) return false;
    if (step.inputs.size() > 1) given = ListsOf(step.inputs[1], step, true);
    const auto in_range = [](double weight) { return std::abs(static_cast<float>(weight)) < static_cast<float>(kLargestInput); };
    if (weighted && !Numbers(given, &weights, "is not a weight: a number below 1e15", in_range)) return false;
    if (weighted && given->offsets != lists->offsets) return Refuse(" has not one weight for each item");
    AddLists(step, lists->offsets, &ids, weighted ? &weights : nullptr);
    return true;
  }

  bool Text(const Step& step) {
    const Cells* cells = Spelt(WithoutMissing(Input(step.inputs[0])), true);
    std::string lowered;
    Cells words;
    Coded ids;
    if (!cells || !(Words(*cells, reader_.null_words, source_.most_total, &lowered, &words) || TooMany()) || !WithinLimit(words)) return false;
    Code(&words, &ids, "", [&](const Cell& word, uint64_t* key) {
      if (plan_.version > 2) return WrittenKey(reader_.Spelt(word), key), true;
      // The words "null" and "nan" in a sentence are one word.
      if (CellKey(reader_.Spelt(word), key) == kMissing) *key = HashText(kNullWord);
      return true;
    });
    AddLists(step, words.offsets, &ids, nullptr);
    return true;
  }

  bool ExampleId(const Step& step) {
    const Cells* cells = SinglesOf(step.inputs[0]);
    if (!cells) return false;
    std::string bytes;
    std::vector<uint32_t> offsets{0};
    for (const uint64_t& word : cells->words) {
      const Cell cell = cells->Read(word);
      if (bytes.append(cell.kind == Cell::kText ? TrimWhitespace(cell.text) : Printed(cell)).size() > INT32_MAX) return TooMany();
      offsets.push_back(bytes.size());
    }
    out_->AddText(bytes, offsets);
    return true;
  }

  const Plan& plan_;
  std::vector<const Cells*> inputs_;
  std::vector<bool> is_joined_;
  const Source source_;
  ColumnSink* out_;
  CellReader reader_;
  size_t rows_ = 0;                 // of the current step
  std::list<Cells> made_, joined_;  // columns made by the current step, and by the joins
  std::vector<Part> parts_;
  Coded column_;  // reused, since a single row's time goes mostly into allocating
};

}  // namespace

std::optional<Refusal> Extract(const Plan& plan, std::vector<const Cells*> inputs, Source source, ColumnSink* out) {
  Extraction extraction(plan, std::move(inputs), source, out);
  if (std::all_of(plan.steps.begin(), plan.steps.end(), [&](const Step& step) { return extraction.Run(step); })) return {};
  return std::move(extraction.refusal);
}

}  // namespace slotgraph
