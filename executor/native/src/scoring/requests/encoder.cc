// Runs the feature plan on a request, and finds the row that a refusal is for.
#include "scoring/requests/encoder.h"

#include "features/cell_reader.h"

namespace slotgraph {
namespace {

constexpr size_t kMostItemsInAnExample = 1000000;

template <typename Values>
Tensor Integers(const Values& values) {
  const Tensor tensor(Type::kSigned, {static_cast<int64_t>(values.size())});
  return std::copy(values.begin(), values.end(), tensor.integers()), tensor;
}

Column Joined(std::array<Column, 2> parts, std::array<int64_t, 2> sizes) {
  for (const int at : {0, 1}) parts[at] = parts[at].examples() == sizes[at] ? parts[at] : parts[at].Repeated(sizes[at]);
  Axes shape = parts[0].values.shape;
  const int64_t before = shape[0];
  shape.Set(0, before + parts[1].values.rows());
  Column both{Tensor(parts[0].values.type, shape), {}};
  parts[0].values.CopyTo(both.values.Sliced(0, 0, before)), parts[1].values.CopyTo(both.values.Sliced(0, before, shape[0] - before));
  if (!parts[0].is_ragged()) return both;
  both.offsets = Tensor(Type::kSigned, {sizes[0] + sizes[1] + 1});
  for (int64_t at = 0; at < both.offsets.rows(); ++at) both.offsets.integers()[at] = at < sizes[0] ? parts[0].Start(at) : before + parts[1].Start(at - sizes[0]);
  return both;
}

}  // namespace

// Encodes each column as soon as it is extracted.
class Encoded final : public ColumnSink {
 public:
  Encoded(const RowEncoder& encoder, int64_t most_items) : encoder_(encoder), items_left_(most_items) {
    columns.reserve(encoder.fields.size() + 1), deferred_.reserve(encoder.fields.size());
  }

  void Add(const Coded& coded, const std::vector<uint32_t>& offsets) override {
    const Encoding& encoding = Next(offsets);
    const int64_t items = coded.codes.size(), width = std::max<size_t>(encoding.width, 1);
    Expect(encoding.kind != Encoding::kText && items % width == 0, "a feature has the wrong encoding");
    if (!offsets.empty() && (items_left_ -= items) < 0) throw Failure(Failure::kTooLarge, "the request's lists have more items than the limit allows");
    const size_t number = columns.size() - 1;
    const Tensor& out = columns.back().values = Tensor(encoder_.types_[number], {items / width, width});
    if (encoding.kind == Encoding::kVocabulary && items == 1) return encoding.vocabulary->PrefetchEntry(*out.integers() = coded[0]), deferred_.push_back(number);
    const ExtractedColumn column{{static_cast<uint32_t>(coded.values.size()), static_cast<uint32_t>(items), 8, 4, 0, {}}, nullptr, coded.values.data(), coded.codes.data()};
    if (!encoder_of_columns_.Encode(encoding, column, &values_) && too_large < 0) too_large = number;
    const auto value = [&](int64_t at) { return values_[encoding.kind == Encoding::kScaled ? at : coded.codes[at]]; };
    if (out.type != Type::kFloat) for (int64_t at = 0; at < items; ++at) reinterpret_cast<uint64_t*>(out.data)[at] = value(at);
    else for (int64_t at = 0; at < items; ++at) std::memcpy(out.data + 4 * at, &static_cast<const uint32_t&>(value(at)), 4);
  }

  void AddText(std::string_view bytes, const std::vector<uint32_t>& offsets) override { Next(offsets), columns.back().values = Integers(bytes); }

  // Looks up the columns of a single key, all together. One at a time, each would wait for two cache misses.
  std::vector<Column> Finished() {
    Expect(columns.size() == encoder_.fields.size(), "a feature is missing");
    for (const size_t at : deferred_) encoder_.encodings_[at].vocabulary->PrefetchKey(*columns[at].values.integers());
    for (const size_t at : deferred_) *columns[at].values.integers() = ColumnEncoder::IdOf(encoder_.encodings_[at], *columns[at].values.integers());
    return std::move(columns);
  }

  std::vector<Column> columns;
  int64_t too_large = -1;  // the first field with a number that is

 private:
  const Encoding& Next(const std::vector<uint32_t>& offsets) {
    Expect(columns.size() < encoder_.encodings_.size() && offsets.empty() == (encoder_.encodings_[columns.size()].width > 0), "a feature lacks its encoding");
    columns.emplace_back();
    if (!offsets.empty()) columns.back().offsets = Integers(offsets);
    return encoder_.encodings_[columns.size() - 1];
  }

  const RowEncoder& encoder_;
  int64_t items_left_;
  ColumnEncoder encoder_of_columns_;
  std::vector<uint64_t> values_;
  std::vector<size_t> deferred_;
};

RowEncoder::RowEncoder(Part described, const std::vector<Declared>& feeds) : columns(described), fields(described("fields").Items<std::string>()), feeds_(feeds) {
  if (columns.holds_feeds) {
    Expect(feeds.size() == columns.names.size() && fields.size() == feeds.size(), "a feed has no column");
    return;
  }
  plan_ = ReadPlan(described("plan")), encodings_ = ReadEncodings(described("encodings"));
  for (const Part type : described("types").Items()) types_.push_back(static_cast<Type>(type.Below(static_cast<size_t>(Type::kCount))));
  Expect(plan_.fixed.size() == columns.names.size() && encodings_.size() == fields.size() && types_.size() == fields.size(), "the features are malformed");
  for (const std::string& text : plan_.fixed) fixed_.emplace_back(), fixed_.back().words = {fixed_.back().Word(text)};
}

int64_t RowEncoder::Find(std::string_view field) const {
  const auto found = std::find(fields.begin(), fields.end(), field);
  return found == fields.end() ? -1 : found - fields.begin();
}

std::vector<Column> RowEncoder::Encode(const Rows& rows, int64_t most_items, bool explains) const {
  return columns.holds_feeds ? ReadFeeds(rows) : EncodeRange(rows, 0, rows.size, most_items, explains);
}

// Whatever can't be encoded together is halved. That ends at the first bad row, and separates lists from single values.
std::vector<Column> RowEncoder::EncodeRange(const Rows& rows, size_t first, size_t count, int64_t most_items, bool explains) const {
  std::vector<RequestColumn> slices(count < rows.size ? columns.names.size() : 0);
  std::vector<const Cells*> inputs(columns.names.size());
  bool is_mixed = false;
  for (size_t at = 0; at < inputs.size(); ++at) {
    const RequestColumn* given = rows.Given(at);
    if (given && !slices.empty() && !rows.IsFromContext(at)) {
      for (size_t row = first; row < first + count; ++row) slices[at].AddRowOf(*given, row);
      given = &slices[at];
    }
    inputs[at] = given ? &given->cells : &fixed_[at];
    is_mixed |= given && given->is_mixed();
  }
  if (!is_mixed || count < 2) {
    Encoded encoded(*this, most_items);
    const std::optional<Refusal> refusal = Extract(plan_, std::move(inputs), {false, false, kMostItemsInAnExample, static_cast<size_t>(most_items)}, &encoded);
    if (!refusal && encoded.too_large < 0) return encoded.Finished();
    const std::string problem = refusal ? "column " + Quoted(columns.names[refusal->input]) + refusal->why
                                        : "column " + Quoted(fields[encoded.too_large]) + " would reach the model as a value beyond 1e15, or is not finite";
    if (refusal && refusal->is_too_large) throw Failure(Failure::kTooLarge, problem);
    if (refusal && rows.IsFromContext(refusal->input)) throw Failure(Failure::kBadRows, "the context: " + problem);
    if (count < 2 || !explains) throw Failure(Failure::kBadRows, problem, count == 1 ? first : -1);
  }
  const std::array<int64_t, 2> sizes{static_cast<int64_t>(count / 2), static_cast<int64_t>(count - count / 2)};
  std::vector<Column> both = EncodeRange(rows, first, sizes[0], most_items, explains);
  for (const Column& column : both) most_items -= column.is_ragged() ? std::min(column.values.rows(), most_items) : 0;
  const std::vector<Column> later = EncodeRange(rows, first + sizes[0], sizes[1], most_items, explains);
  for (size_t at = 0; at < both.size(); ++at) both[at] = Joined({both[at], later[at]}, sizes);
  return both;
}

std::vector<Column> RowEncoder::ReadFeeds(const Rows& rows) const {
  std::vector<Column> read;
  CellReader reader(3);
  for (size_t at = 0; at < feeds_.size(); ++at) {
    const Declared& feed = feeds_[at];
    const auto refuse = [&](const std::string& why, int64_t row) { throw Failure(Failure::kBadRows, "column " + Quoted(feed.name) + why, row); };
    if (!rows.Given(at)) refuse(" is missing. This model has no features, so its rows hold its feeds", -1);
    const Cells& cells = rows.Given(at)->cells;
    const size_t width = feed.item_shape.Count();
    std::vector<int64_t> offsets{0};
    const Tensor values(feed.type(), {static_cast<int64_t>(cells.words.size())});
    bool has_negative = false, has_large = false;
    for (size_t row = 0; row < cells.rows(); ++row) {
      const size_t count = cells.Start(row + 1) - cells.Start(row);
      if (feed.slot < 0 ? count != width : count % width) refuse(" has " + std::to_string(count) + " values, not " + std::to_string(width) + (feed.slot < 0 ? "" : " for each item"), row);
      offsets.push_back(cells.Start(row + 1) / width);
      for (size_t item = cells.Start(row); item < cells.Start(row + 1); ++item) {
        const Cell cell = cells.Read(cells.words[item]);
        double number = 0;
        uint64_t magnitude = cell.magnitude;
        bool negative = cell.negative;
        const bool fits = values.type == Type::kFloat ? reader.Number(cell, &number) && !std::isnan(number) && (feed.dtype != "bool" || number == 0 || number == 1)
                                                      : cell.is_whole() || ReadWhole(Trim(cell.text), &magnitude, &negative);
        if (values.type != Type::kFloat) has_negative |= negative, has_large |= !negative && magnitude >> 63;
        if (!fits || (has_negative && (has_large || values.type == Type::kUnsigned || (negative && magnitude > uint64_t{1} << 63)))) {
          refuse(": " + Quoted(reader.AsWritten(cell)) + " does not fit its type, " + feed.dtype, row);
        }
        values.type == Type::kFloat ? void(values.floats()[item] = number) : void(values.integers()[item] = negative ? -magnitude : magnitude);
      }
    }
    read.push_back({values.Reshaped(feed.ShapeFor(offsets.back())), feed.slot < 0 ? Tensor() : Integers(offsets)});
    if (has_large) read.back().values.type = Type::kUnsigned;
  }
  return read;
}

}  // namespace slotgraph
