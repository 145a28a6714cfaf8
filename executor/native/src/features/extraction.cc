// Runs the feature plan's extraction steps, which turn columns of cells into keys and numbers.
#include "features/extraction.h"

#include <cmath>
#include <deque>

#include "base/mix.h"
#include "features/cell_lists.h"
#include "features/cell_reader.h"

namespace slotgraph {
namespace {

constexpr double kLargestInput = 1e15;
constexpr char kNullWord[] = "null";

class Extraction {
 public:
  Extraction(const Plan& plan, std::vector<const Cells*> inputs, Source source, ExtractedWriter* out)
      : plan_(plan), inputs_(std::move(inputs)), is_joined_(inputs_.size()), source_(source), out_(out), reader_(plan.version) {}

  bool Run(const Step& step) {
    made_.clear();
    switch (step.kind) {
      case Step::kJoin: return Join(step);
      case Step::kCross: return Cross(step);
      case Step::kSequence: return Sequence(step);
      case Step::kText: return Text(step);
      case Step::kExampleId: return ExampleId(step);
      default: return step.kind == Step::kNumbers && step.size > 1 ? Vector(step) : OneValue(step);
    }
  }

 private:
  // A feature's ids, kept for the cross that follows.
  struct Part {
    Coded ids;
    std::vector<uint32_t> offsets;
  };

  // Returns an input column, and sets the reader up for it until the next call.
  const Cells* Input(size_t input) {
    reader_.decimal_comma = source_.decimal_comma && !is_joined_[input];
    reader_.null_words = plan_.version < 3 || (plan_.null_words && !is_joined_[input]);
    reader_.notation = plan_.notations[input];
    return inputs_[input];
  }

  // SinglesOf, ListsOf and WithoutMissing return null if the column has the wrong shape, or can't be read.
  const Cells* SinglesOf(size_t input) {
    const Cells* cells = Input(input);
    return !cells->is_list() ? cells : Singles(*cells, &made_.emplace_back()) ? &made_.back() : nullptr;
  }

  // In a column of numbers, the reference takes a missing one for a list of one. That matters if items are `counted`.
  const Cells* ListsOf(size_t input, const Step& step, bool counted) {
    const Cells* cells = Input(input);
    if (!cells->is_list()) {
      if (counted && cells->has_numbers && std::count(cells->words.begin(), cells->words.end(), 0)) return nullptr;
      if (!Split(*cells, step.separator, plan_.version, &made_.emplace_back())) return nullptr;
      cells = &made_.back();
    }
    return WithinLimit(*cells) ? cells : nullptr;
  }

  const Cells* WithoutMissing(const Cells* cells) { return Without(cells, plan_.missing, false); }

  const Cells* Without(const Cells* cells, const std::vector<uint64_t>& keys, bool by_value) {
    if (!cells || keys.empty()) return cells;
    Cells& kept = made_.emplace_back(*cells);
    for (uint64_t& word : kept.words) {
      uint64_t key;
      if (!reader_.Key(kept.Read(word), by_value, false, &key)) return nullptr;
      if (std::count(keys.begin(), keys.end(), key)) word = 0;
    }
    return &kept;
  }

  void Emit(const Step& step, Coded column, const std::vector<uint32_t>& offsets = {}) {
    step.is_part ? parts_.push_back({std::move(column), offsets}) : out_->Add(column, offsets);
  }

  bool WithinLimit(const Cells& lists) const {
    const auto too_long = [&](uint32_t start, uint32_t end) { return end - start > source_.most_items; };
    return std::adjacent_find(lists.offsets.begin(), lists.offsets.end(), too_long) == lists.offsets.end();
  }

  // Dictionary-encodes a column, and calls `read(cell, &value)` once for each distinct word.
  template <typename Read>
  static bool Code(const Cells* cells, Coded* column, Read read) {
    if (!cells) return false;
    *column = Coded(cells->words);
    for (uint64_t& value : column->values) {
      const uint64_t word = value;
      if (!read(cells->Read(word), &value)) return false;
    }
    if (cells->has_long_cells()) MergeEqualValues(column);  // equal long cells have different words
    return true;
  }

  static void MergeEqualValues(Coded* column) {
    Coded distinct(column->values);
    for (uint32_t& code : column->codes) code = distinct.codes[code];
    column->values = std::move(distinct.values);
  }

  bool Keys(const Cells* cells, const Step& step, Coded* column) {
    return Code(cells, column, [&](const Cell& cell, uint64_t* key) {
      if (!reader_.Key(cell, step.last_raw.has_value(), source_.only_ids || step.last_raw, key)) return false;
      return !step.last_raw || *key <= *step.last_raw || *key == kMissingKey;
    });
  }

  // Reads numbers, rounded to float32. `accept(number)` checks each one, and may change it.
  template <typename Accept>
  bool Numbers(const Cells* cells, Coded* column, Accept accept) {
    return Code(cells, column, [&](const Cell& cell, uint64_t* bits) {
      double number;
      if (!reader_.Number(cell, &number) || !accept(number)) return false;
      return *bits = BitsOf(static_cast<float>(number)), true;
    });
  }

  bool Amounts(const Cells* cells, const Step& step, Coded* column) {
    return Code(Without(cells, step.keys, true), column, [&](const Cell& cell, uint64_t* value) {
      double number;
      return reader_.Amount(cell, &number) && (*value = step.is_part ? BucketOf(step.numbers, number) : BitsOf(number), true);
    });
  }

  bool OneValue(const Step& step) {
    Coded column;
    if (!OneValue(SinglesOf(step.inputs[0]), step, &column)) return false;
    Emit(step, std::move(column));
    return true;
  }

  bool OneValue(const Cells* cells, const Step& step, Coded* column) {
    switch (step.kind) {
      case Step::kNumbers: return Amounts(cells, step, column);
      case Step::kNumberLabel: return Numbers(cells, column, [&](double number) { return step.may_lack || !std::isnan(number); });
      case Step::kSampleWeight: return Numbers(cells, column, [](double number) { return number >= 0; });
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
      if (step.kind == Step::kGroup || (step.last_raw && step.keys.empty())) return false;
      if (!step.keys.empty()) key = step.keys[0];
    }
    return true;
  }

  bool Times(const Cells* cells, const Step& step, Coded* column) {
    const bool read = Code(cells, column, [&](const Cell& cell, uint64_t* value) {
      Moment moment;
      if (!reader_.Time(cell, step.pattern, &moment)) return false;
      const double seconds = moment.seconds;
      if (std::isnan(seconds) && step.may_lack) return *value = BitsOf(NAN), true;
      if (std::isnan(seconds)) return *value = kMissingKey, step.kind == Step::kTimePart;
      if (step.kind == Step::kTime) return *value = BitsOf(seconds), true;
      if (step.kind == Step::kNanoseconds) {
        if (!moment.nanoseconds) return false;
        return *value = BitsOf(static_cast<double>(*moment.nanoseconds - 1000000000 * static_cast<__int128>(std::floor(seconds)))), true;
      }
      *value = PartOf(seconds, static_cast<TimePart>(step.size));
      return reader_.notation != (moment.is_local ? Notation::kOffsetTime : Notation::kLocalTime);
    });
    if (read) MergeEqualValues(column);
    return read;
  }

  bool BinaryLabels(const Cells* cells, const Step& step, Coded* column) {
    bool has_zero = false, has_minus_one = false;
    return Code(cells, column, [&](const Cell& cell, uint64_t* bits) {
      Cell plain;
      double number;
      if (!reader_.PlainLabel(cell, &plain) || !reader_.Number(plain, &number)) return false;
      if (std::isnan(number)) return *bits = BitsOf(NAN), step.may_lack;
      has_zero |= number == 0, has_minus_one |= number == -1;
      *bits = BitsOf(number == 1);
      return (number == 0 || std::abs(number) == 1) && !(has_zero && has_minus_one);
    });
  }

  bool PositiveLabels(const Cells* cells, const Step& step, Coded* column) {
    return Code(cells, column, [&](const Cell& cell, uint64_t* bits) {
      Cell plain;
      uint64_t key;
      double number = NAN;
      if (!reader_.PlainLabel(cell, &plain) || !reader_.Key(plain, true, source_.only_ids, &key)) return false;
      // A word such as None may be a label, so only a blank is surely missing.
      if (key == kMissingKey) return *bits = BitsOf(NAN), step.may_lack && plain.text.empty();
      bool positive = std::count(step.keys.begin(), step.keys.end(), key);
      if (!positive && !step.numbers.empty() && !reader_.Number(plain, &number)) return false;
      for (size_t at = 0; at + 1 < step.numbers.size(); at += 2) positive |= step.numbers[at] <= number && number <= step.numbers[at + 1];
      return *bits = BitsOf(positive), true;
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
      if (!reader_.Time(cell, step.pattern, &moment)) return false;
      return *bits = BitsOf(!std::isnan(moment.seconds) ? moment.seconds : step.may_lack ? INFINITY : -INFINITY), true;
    };
    if (!Code(SinglesOf(step.inputs[step.size]), &times, read_time)) return false;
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
      TakeRows(step.table->columns[at - first], rows, &joined_.emplace_back());
      if (plan_.version > 2 && !PreferOwn(*Input(step.inputs[at]), &joined_.back(), &given)) return false;
      inputs_[step.inputs[at]] = &joined_.back(), is_joined_[step.inputs[at]] = true;
    }
    std::vector<uint64_t> unmatched(rows.size());
    for (size_t row = 0; row < rows.size(); ++row) {
      unmatched[row] = BitsOf(rows[row] < 0 && keys[row] != kMissingKey && (!given[row] || given[row] < width));
    }
    out_->Add(Coded(unmatched));
    return true;
  }

  // Replaces the joined values with those that the rows have themselves.
  bool PreferOwn(const Cells& own, Cells* joined, std::vector<uint32_t>* given) {
    if (own.is_list()) return own.words.empty();
    for (size_t row = 0; row < own.words.size(); ++row) {
      if (!own.words[row]) continue;
      uint64_t key;
      if (joined->is_list() || reader_.decimal_comma || !reader_.Key(own.Read(own.words[row]), false, false, &key)) return false;
      if (key != kMissingKey) joined->words[row] = own.CopyTo(*joined, own.words[row]), ++(*given)[row];
    }
    return true;
  }

  bool Vector(const Step& step) {
    const Cells* lists = ListsOf(step.inputs[0], step, true);
    Coded column;
    if (!Amounts(lists, step, &column) || lists->rows() * step.size > INT32_MAX) return false;
    std::vector<uint32_t> codes;
    for (size_t row = 0; row < lists->rows(); ++row) {
      const auto first = column.codes.begin() + lists->offsets[row], last = column.codes.begin() + lists->offsets[row + 1];
      if (first != last && static_cast<size_t>(last - first) != step.size) return false;
      first == last ? codes.insert(codes.end(), step.size, column.values.size()) : codes.insert(codes.end(), first, last);
    }
    column.values.push_back(BitsOf(NAN));
    column.codes = std::move(codes);
    out_->Add(column);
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
    for (size_t row = 0; row < inputs_[0]->rows(); ++row) {
      combined.assign(1, 0);
      for (const auto& [ids, its_offsets] : parts) {
        const size_t first = its_offsets.empty() ? row : its_offsets[row], last = its_offsets.empty() ? row + 1 : its_offsets[row + 1];
        if (combined.size() * (last - first) > source_.most_items) return false;
        longer.clear();
        for (const uint64_t key : combined) {
          for (size_t at = first; at < last; ++at) longer.push_back(Mix(key + 1) ^ ids[at]);
        }
        combined.swap(longer);
      }
      for (const uint64_t key : combined) keys.push_back(Mix(key));
      if (keys.size() > INT32_MAX) return false;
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
      Emit(step, std::move(*column), offsets);
    }
  }

  bool Sequence(const Step& step) {
    const bool weighted = step.inputs.size() > 1 || !step.pattern.empty();
    const Cells *lists = ListsOf(step.inputs[0], step, weighted), *given = nullptr;
    if (lists && !step.pattern.empty()) {
      Cells &items = made_.emplace_back(), &own_weights = made_.emplace_back();
      lists = SplitWeights(*lists, step.pattern, &items, &own_weights) ? &items : nullptr, given = &own_weights;
    }
    Coded ids, weights;
    if (!Keys(WithoutMissing(lists), step, &ids)) return false;
    if (step.inputs.size() > 1) given = ListsOf(step.inputs[1], step, true);
    const auto in_range = [](double weight) { return std::abs(static_cast<float>(weight)) < static_cast<float>(kLargestInput); };
    if (weighted && !(Numbers(given, &weights, in_range) && given->offsets == lists->offsets)) return false;
    AddLists(step, lists->offsets, &ids, weighted ? &weights : nullptr);
    return true;
  }

  bool Text(const Step& step) {
    const Cells* cells = WithoutMissing(Input(step.inputs[0]));
    std::string lowered;
    Cells words;
    Coded ids;
    if (!cells || cells->is_list() || !Words(*cells, reader_.null_words, &lowered, &words) || !WithinLimit(words)) return false;
    Code(&words, &ids, [&](const Cell& word, uint64_t* key) {
      if (plan_.version > 2) return WrittenKey(word.text, key), true;
      // The words "null" and "nan" in a sentence are one word.
      if (CellKey(word.text, key) == kMissing) *key = HashText(kNullWord);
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
      if (cell.kind == Cell::kInteger) {
        bytes.append(cell.negative, '-').append(std::to_string(cell.magnitude));
      } else {
        bytes.append(TrimWhitespace(cell.text));
      }
      if ((cell.kind != Cell::kText && cell.kind != Cell::kInteger) || bytes.size() > INT32_MAX) return false;
      offsets.push_back(bytes.size());
    }
    out_->AddText(bytes, offsets);
    return true;
  }

  const Plan& plan_;
  std::vector<const Cells*> inputs_;
  std::vector<bool> is_joined_;
  const Source source_;
  ExtractedWriter* out_;
  CellReader reader_;
  std::deque<Cells> made_, joined_;  // columns made by the current step, and by the joins
  std::vector<Part> parts_;
};

}  // namespace

bool Extract(const Plan& plan, std::vector<const Cells*> inputs, Source source, ExtractedWriter* out) {
  Extraction extraction(plan, std::move(inputs), source, out);
  return std::all_of(plan.steps.begin(), plan.steps.end(), [&](const Step& step) { return extraction.Run(step); });
}

}  // namespace slotgraph
