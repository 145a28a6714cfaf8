// Loads a program, and runs it on a tile of examples at a time, so that its values stay in the cache.
#include "scoring/program/program.h"

#include "base/range.h"
#include "base/thread_pool.h"

namespace slotgraph {
namespace {

constexpr int64_t kTileExamples = 96;

Declared ReadDeclared(Part described, size_t values, size_t slots) {
  Declared read{described("name"), described("dtype"), {}, described("slot").is_null() ? -1 : static_cast<int64_t>(described("slot").Below(slots)),
                described("is_batched"), described("value").Below(values)};
  for (const int64_t size : described("shape").Items<int64_t>()) read.item_shape.Add(size);
  Expect(read.item_shape.Count() && (read.is_batched || read.slot < 0), "a value has no shape");
  return read;
}

std::string WithCommas(int64_t number) {
  std::string digits = std::to_string(number);
  for (size_t at = digits.size(); at > 3; at -= 3) digits.insert(at - 3, ",");
  return digits;
}

Tensor OwnersOf(const Tensor& offsets) {
  const int64_t* edges = offsets.integers();
  const Tensor owners(Type::kSigned, {edges[offsets.rows() - 1]});
  for (int64_t example = 0; example + 1 < offsets.rows(); ++example) std::fill(owners.integers() + edges[example], owners.integers() + edges[example + 1], example);
  return owners;
}

Tensor Tiled(const Tensor& x, int64_t count) {
  Axes stacked{count}, joined = x.shape;
  for (int axis = 0; axis < x.rank(); ++axis) stacked.Add(x.shape[axis]);
  joined.Set(0, x.rows() * count);
  return x.Broadcast(stacked).Reshaped(joined);
}

Tensor OffsetsFrom(const Column& column, int64_t first, int64_t count) {
  const Tensor offsets(Type::kSigned, {count + 1});
  const bool repeats = column.examples() == 1;
  for (int64_t at = 0; at <= count; ++at) offsets.integers()[at] = repeats ? at * column.Start(1) : column.Start(first + at) - column.Start(first);
  return offsets;
}

}  // namespace

Column Column::Repeated(int64_t count) const { return {Tiled(values, count), is_ragged() ? OffsetsFrom(*this, 0, count) : Tensor()}; }

Axes Declared::ShapeFor(int64_t rows) const {
  Axes shape;
  if (is_batched) shape.Add(rows);
  for (int axis = 0; axis < item_shape.rank; ++axis) shape.Add(item_shape[axis]);
  return shape;
}

// A request's feeds, and what is worked out once because all of its examples share it.
class Request {
 public:
  Request(const Program& program, std::vector<Column> given, int64_t examples, Effort effort);

  std::vector<Column> Run();

  // Counts a shared slot's items once for each example, if they are repeated for the first time.
  void NoteRepeats(size_t slot) {
    if (slots[slot]->examples() != examples_ && !is_repeated_[slot].exchange(true)) Spend(slots[slot]->Start(1) * examples_);
  }

  const Program& program;
  const Effort effort;
  std::vector<const Column*> slots;  // a feed of each
  std::vector<Tensor> shared;

 private:
  friend class Values;

  void Spend(int64_t items) {
    if ((items_ += items) <= effort.most_items) return;
    throw Failure(Failure::kTooLarge, "the request's lists come to at least " + WithCommas(items_) + " items, which is over the limit of " +
                                          WithCommas(effort.most_items) + " (--max-items); a context counts for each candidate, so send fewer candidates, or shorter lists");
  }

  void CheckFeeds();
  void RunShared();
  void RunTile(int64_t first, int64_t count, std::vector<Column>& outputs);
  void RunTiles(int64_t tiles, std::vector<Column>& outputs);

  std::vector<Column> given_;
  const int64_t examples_;
  std::vector<bool> is_shared_, is_op_shared_;
  std::vector<std::atomic<bool>> is_repeated_;
  std::atomic<int64_t> items_{0};
  std::vector<Type> types_;  // of the outputs, which may turn out to be unsigned
};

// The values of one tile, or of a request's shared example, or of a program's constants.
class Values final : public Scope {
 public:
  Values(const Program& program, Request* request, bool is_tile) : own(program.constants_.size()), program_(program), request_(request), is_tile_(is_tile) {}

  const Tensor& Get(size_t value) override {
    if (own[value].data) return own[value];
    if (program_.constants_[value].data) return program_.constants_[value];
    return own[value] = Made(value);
  }

  const Tensor* Shared(size_t value) override {
    return shares && request_->is_shared_[value] && request_->shared[value].data ? &request_->shared[value] : nullptr;
  }

  void Run(const Node& node) {
    own[node.output] = node.function({node, *this});
    for (size_t at = 0; is_tile_ && at < node.last_reads.size(); ++at) own[node.last_reads[at]].data = nullptr, own[node.last_reads[at]].memory = {};
  }

  std::vector<Tensor> own;

 private:
  // Makes a value that is seldom needed, or repeats a shared one.
  Tensor Made(size_t value) {
    Expect(request_, "a value is missing");
    if (value == program_.rows_) return Tensor(Type::kFloat, {examples, 0});
    for (size_t slot = 0; slot < program_.slots_.size(); ++slot) {
      if (value == program_.slots_[slot].offsets) return OffsetsFrom(*request_->slots[slot], first, examples);
      if (value == program_.slots_[slot].owners) return request_->NoteRepeats(slot), OwnersOf(OffsetsFrom(*request_->slots[slot], first, examples));
    }
    const Tensor* once = Shared(value);
    Expect(once, "a value is missing");
    if (static_cast<size_t>(program_.slot_of_[value]) < program_.slots_.size()) request_->NoteRepeats(program_.slot_of_[value]);
    return Tiled(once->Borrowed(), examples);
  }

  const Program& program_;
  Request* const request_;
  const bool is_tile_;
};

Request::Request(const Program& program, std::vector<Column> given, int64_t examples, Effort effort)
    : program(program), effort(effort), slots(program.slots_.size()), given_(std::move(given)), examples_(examples), is_repeated_(slots.size()) {
  Expect(given_.size() == program.feeds.size(), "a feed is missing");
  // Slots of equal lengths are shared together, or not at all.
  std::vector<bool> varies(slots.size());
  for (size_t at = 0; at < given_.size(); ++at) {
    const Declared& feed = program.feeds[at];
    const Column& column = given_[at];
    Expect(column.is_ragged() == (feed.slot >= 0) && (column.examples() == examples || column.examples() == 1), "a feed has the wrong shape");
    if (const Axes shape = feed.ShapeFor(column.values.rows()); !(shape == column.values.shape)) given_[at].values = column.values.Reshaped(shape);
    if (feed.slot >= 0 && column.examples() == examples) varies[feed.slot] = true;
  }
  bool shares = false;
  for (size_t at = 0; at < given_.size(); ++at) {
    const int64_t slot = program.feeds[at].slot;
    if (slot >= 0) Spend(given_[at].values.rows());
    if (given_[at].examples() == examples) continue;
    if (!program.mixes_examples_ && (slot < 0 || !varies[slot])) {
      shares = true;
      continue;
    }
    if (slot >= 0) Spend(given_[at].values.rows() * examples);
    given_[at] = given_[at].Repeated(examples);
  }
  CheckFeeds();
  if (shares) RunShared();
}

void Request::CheckFeeds() {
  for (size_t at = 0; at < given_.size(); ++at) {
    const Declared& feed = program.feeds[at];
    if (feed.slot < 0) continue;
    const Column &own = given_[at], &first = *(slots[feed.slot] = slots[feed.slot] ? slots[feed.slot] : &own);
    for (int64_t example = 0; &own != &first && example < own.examples(); ++example) {
      if (own.Start(example + 1) == first.Start(example + 1)) continue;
      const auto length = [&](const Column& column) { return std::to_string(column.Start(example + 1) - column.Start(example)); };
      throw Failure(Failure::kBadRows, Quoted(feed.name) + " has " + length(own) + " items, but it is aligned with " +
                                           Quoted(program.feeds[&first - given_.data()].name) + ", which has " + length(first), example);
    }
  }
  Expect(!std::count(slots.begin(), slots.end(), nullptr), "a slot has no feed");
}

void Request::RunShared() {
  Values values(program, this, false);
  values.examples = 1;
  is_shared_.resize(values.own.size());
  for (size_t at = 0; at < given_.size(); ++at) {
    const Declared& feed = program.feeds[at];
    if (given_[at].examples() == examples_) continue;
    is_shared_[feed.value] = true, values.own[feed.value] = given_[at].values;
    if (feed.slot < 0) continue;
    const Program::Slot& slot = program.slots_[feed.slot];
    is_shared_[slot.offsets] = is_shared_[slot.owners] = true, values.own[slot.offsets] = given_[at].offsets;
  }
  for (const std::vector<Node>& op : program.ops_) {
    const auto is_ready = [&](size_t value) { return is_shared_[value] || value == program.rows_ || program.constants_[value].data; };
    const auto reads_shared = [&](const Node& node) { return is_shared_[node.output] = std::all_of(node.inputs.begin(), node.inputs.end(), is_ready); };
    const bool is_shared = std::all_of(op.begin(), op.end(), reads_shared);
    is_op_shared_.push_back(is_shared);
    for (const Node& node : op) is_shared ? values.Run(node) : void(is_shared_[node.output] = false);
  }
  shared = std::move(values.own);
  // The tiles' threads must not count references to one block.
  const size_t count = shared.size();
  shared.resize(2 * count);
  for (size_t at = 0; at < count; ++at) shared[count + at].memory = std::move(shared[at].memory);
}

void Request::RunTile(int64_t first, int64_t count, std::vector<Column>& outputs) {
  Values values(program, this, true);
  values.first = first, values.examples = count, values.ranks = effort.ranks, values.shares = !is_shared_.empty();
  const auto rows_of = [&](const Column& column) {
    return column.values.Borrowed().Sliced(0, column.Start(first), column.Start(first + count) - column.Start(first));
  };
  for (size_t at = 0; at < given_.size(); ++at) {
    if (given_[at].examples() != examples_) continue;
    values.own[program.feeds[at].value] = count == examples_ ? std::move(given_[at].values) : rows_of(given_[at]);
  }
  for (size_t at = 0; at < program.ops_.size(); ++at) {
    if (at < is_op_shared_.size() && is_op_shared_[at]) continue;
    for (const Node& node : program.ops_[at]) values.Run(node);
  }
  for (size_t at = 0; at < outputs.size(); ++at) {
    const Tensor &value = values.Get(program.outputs[at].value), place = program.outputs[at].is_batched ? rows_of(outputs[at]) : outputs[at].values.Borrowed();
    Expect(value.shape == place.shape, "an output has the wrong shape");
    value.CopyTo(place);
    if (!first) types_.push_back(std::max(value.type, place.type));
  }
}

std::vector<Column> Request::Run() {
  std::vector<Column> outputs;
  for (const Declared& output : program.outputs) {
    Column& column = outputs.emplace_back();
    if (output.slot >= 0) column.offsets = OffsetsFrom(*slots[output.slot], 0, examples_);
    column.values = Tensor(output.type(), output.ShapeFor(column.Start(examples_)));
  }
  const int64_t tiles = program.mixes_examples_ ? 1 : PartsOf(examples_, kTileExamples);
  const int64_t threads = std::min(tiles, effort.helpers + 1);
  if (tiles > 1) RunTiles(PartsOf(tiles, threads) * threads, outputs);
  if (tiles == 1) RunTile(0, examples_, outputs);
  for (size_t at = 0; at < types_.size(); ++at) outputs[at].values.type = types_[at];
  return outputs;
}

void Request::RunTiles(int64_t tiles, std::vector<Column>& outputs) {
  std::vector<std::exception_ptr> errors(tiles);
  const auto run = [&](int64_t tile) {
    try {
      const Range own = EvenPart(examples_, 6, tile, tiles);
      if (own.size() > 0) RunTile(own.begin, own.size(), outputs);
    } catch (...) {
      errors[tile] = std::current_exception();
    }
  };
  Tasks tasks(tiles, run);
  effort.helpers ? ThreadPool::Get().Run(tasks, effort.helpers) : tasks.Work(true);
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

std::vector<Column> Program::Run(std::vector<Column> given, int64_t examples, Effort effort) const {
  if (mixes_examples_ && !examples) throw Failure(Failure::kBadRows, "the feed has no examples");
  return Request(*this, std::move(given), examples, effort).Run();
}

Program::Program(Part described, const Tables& tables) : mixes_examples_(described("mixes_examples")), slot_of_(described("slot_of").Items<int64_t>()) {
  const size_t count = slot_of_.size();
  constants_.resize(count);
  rows_ = described("rows").Below(count);
  for (const Part slot : described("slots").Items()) slots_.push_back({slot("offsets").Below(count), slot("owners").Below(count)});
  for (const Part feed : described("feeds").Items()) feeds.push_back(ReadDeclared(feed, count, slots_.size())), Expect(feeds.back().is_batched, "a feed has no rows");
  for (const Part output : described("outputs").Items()) outputs.push_back(ReadDeclared(output, count, slots_.size()));
  for (const Declared& output : outputs) Expect(output.is_batched || mixes_examples_, "an output has no rows");
  for (const Part each : described("constants").Items()) {
    Axes shape;
    for (const int64_t size : each("shape").Items<int64_t>()) shape.Add(size);
    const auto type = static_cast<Type>(each("type").Below(static_cast<size_t>(Type::kCount)));
    const void* data = type == Type::kFloat ? static_cast<const void*>(each("array").Array<float>(shape.Count()).data) : each("array").Array<int64_t>(shape.Count()).data;
    constants_[each("value").Below(count)] = Tensor(type, shape, data);
  }
  Values folding(*this, nullptr, false);
  for (const Part op : described("ops").Items()) {
    std::vector<Node>& nodes = ops_.emplace_back();
    for (const Part each : op.Items()) {
      AddNode(each, tables);
      const Node& node = nodes.back();
      if (!std::all_of(node.inputs.begin(), node.inputs.end(), [&](size_t input) { return constants_[input].data; })) continue;
      constants_[node.output] = folded_.emplace_back(node.function({node, folding})).Borrowed();
      nodes.pop_back();
    }
    if (nodes.empty()) ops_.pop_back();
  }
  PlanReleases();
}

void Program::AddNode(Part described, const Tables& tables) {
  static const Functions functions = [] {
    Functions all;
    return AddElementwise(all), AddArranging(all), AddProducts(all), AddLookups(all), all;
  }();
  const auto found = functions.find(described("kind"));
  Expect(found != functions.end(), "a node is of an unknown kind");
  Node node{found->second, {}, described("output").Below(constants_.size()), described("attributes").Items<int64_t>(), described("texts").Items<std::string>(), {}, {}};
  for (const Part input : described("inputs").Items()) node.inputs.push_back(input.Below(constants_.size()));
  for (const Part each : described("reads").Items()) {
    Expect(tables.count(each("table")) && each("per_row").Below(INT32_MAX), "a table is missing");
    node.reads.push_back({&tables.at(each("table")), static_cast<int64_t>(each("ids").Below(node.inputs.size())), each("weights"), each("offsets"),
                          static_cast<Pooling>(each("pooling").Below(4)), each("padding").IfAny<uint64_t>(), each("per_row"), each("column")});
  }
  ops_.back().push_back(std::move(node));
}

void Program::PlanReleases() {
  std::vector<bool> is_needed(constants_.size());
  for (const Declared& output : outputs) is_needed[output.value] = true;
  for (auto op = ops_.rbegin(); op != ops_.rend(); ++op) {
    for (auto node = op->rbegin(); node != op->rend(); ++node) {
      for (const size_t input : node->inputs) {
        if (!is_needed[input] && !constants_[input].data) node->last_reads.push_back(input);
        is_needed[input] = true;
      }
    }
  }
}

}  // namespace slotgraph
