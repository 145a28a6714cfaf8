// Joins a model's features, its counters and its program.
#include "scoring/model.h"

namespace slotgraph {
namespace {

// A user's program may declare a feed with another dtype than its feature has.
Tensor Converted(const Tensor& given, const Declared& feed) {
  const Tensor values = given.Contiguous(), converted(feed.type(), given.shape);
  for (int64_t at = 0; at < values.size(); ++at) {
    if (converted.type == Type::kFloat) {
      converted.floats()[at] = values.type == Type::kSigned ? static_cast<float>(values.integers()[at]) : static_cast<uint64_t>(values.integers()[at]);
    } else if (const float value = values.floats()[at]; value == std::floor(value) && std::abs(value) < 0x1p24) {
      converted.integers()[at] = value;
    } else {
      throw Failure(Failure::kBadRows, "the feed " + Quoted(feed.name) + " takes whole numbers, unlike " + std::to_string(value));
    }
  }
  return converted;
}

}  // namespace

Model::Model(Part described, std::shared_ptr<const void> owner, const Model* earlier)
    : identity(described("identity").As<std::string>()), tables(ReadTables(described("tables"), owner, earlier ? &earlier->tables : nullptr)), owner_(owner) {
  if (!described("program").is_null()) program.emplace(described("program"), tables);
  if (described("encoder").is_null()) return;
  const std::vector<Declared> feeds = program ? program->feeds : std::vector<Declared>{};
  encoder.emplace(described("encoder"), feeds);
  if (!described("events").is_null()) {
    observer.emplace(described("observer"), feeds);
    live = std::make_unique<LiveState>(described("events"), *encoder, *observer);
  }
  for (const Declared& feed : feeds) {
    const int64_t field = live && feed.name == live->counters_feed ? encoder->fields.size() : encoder->Find(feed.name);
    Expect(field >= 0 && !std::count(sources_.begin(), sources_.end(), field), "the features lack a feed"), sources_.push_back(field);
  }
}

std::vector<Column> Model::Encode(const Rows& rows, const Effort& effort, bool explains) const {
  std::vector<Column> columns = encoder->Encode(rows, effort.most_items, explains);
  if (live) live->Complete(&columns, rows.size);
  return columns;
}

std::vector<Column> Model::Score(std::vector<Column> encoded, int64_t rows, const Effort& effort) const {
  std::vector<Column> feeds;
  feeds.reserve(sources_.size());
  for (size_t at = 0; at < sources_.size(); ++at) {
    Expect(sources_[at] < encoded.size(), "the features lack a feed");
    Column& feed = feeds.emplace_back(std::move(encoded[sources_[at]]));
    if ((feed.values.type == Type::kFloat) != (program->feeds[at].type() == Type::kFloat)) feed.values = Converted(feed.values, program->feeds[at]);
  }
  std::vector<Column> outputs = program->Run(std::move(feeds), rows, effort);
  for (size_t at = 0; at < outputs.size() && !encoder->columns.holds_feeds; ++at) {
    const Tensor& scores = outputs[at].values;
    if (scores.type != Type::kFloat || outputs[at].is_ragged() || !scores.rank()) continue;
    const float *end = scores.floats() + scores.size(), *bad = std::find_if<const float*>(scores.floats(), end, [](float score) { return !std::isfinite(score); });
    if (bad == end) continue;
    throw Failure(Failure::kBadRows, "the score for " + Quoted(program->outputs[at].name) + " is not finite; the example's values are too large",
                  (bad - scores.floats()) / scores.strides[0]);
  }
  return outputs;
}

}  // namespace slotgraph
