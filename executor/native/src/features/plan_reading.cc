// Reads the description of a feature plan, with its joined tables.
#include "features/extraction.h"

namespace slotgraph {
namespace {

bool Rises(Span<int64_t> offsets, size_t last) {
  return offsets.size && offsets[0] >= 0 && std::is_sorted(offsets.begin(), offsets.end()) && static_cast<size_t>(offsets[offsets.size - 1]) <= last;
}

Cells ReadColumn(Part described, size_t rows) {
  const Span<char> text = described("text").Array<char>();
  const Span<int64_t> edges = described("edges").Array<int64_t>(), lists = described("lists").Array<int64_t>();
  Expect(Rises(edges, text.size) && edges.size <= INT32_MAX && (!lists.size || (Rises(lists, edges.size - 1) && !lists[0])), "a joined column is malformed");
  Cells column;
  for (size_t at = 1; at < edges.size; ++at) column.words.push_back(column.Word(std::string_view(text.data + edges[at - 1], edges[at] - edges[at - 1])));
  column.offsets.assign(lists.begin(), lists.end());
  Expect(column.rows() == rows, "a joined column has the wrong size");
  return column;
}

std::shared_ptr<const SideTable> ReadTable(Part described) {
  const auto table = std::make_shared<SideTable>();
  const Span<uint64_t> keys = described("keys").Array<uint64_t>();
  const Span<double> times = described("times").Array<double>();
  std::vector<int64_t> rows(keys.size);
  table->rows.Insert(keys.data, keys.size, rows.data());
  table->times.assign(times.begin(), times.end());
  for (size_t row = 0; times.size && row <= rows.size(); ++row) {
    if (!row || row == rows.size() || rows[row] != rows[row - 1]) table->starts.push_back(row);
  }
  Expect(!times.size || (times.size == keys.size && table->starts.size() == table->rows.keys().size() + 1), "a joined table is out of order");
  for (const Part column : described("columns").Items()) table->columns.push_back(ReadColumn(column, keys.size));
  return table;
}

}  // namespace

Plan ReadPlan(Part described) {
  Plan plan{{}, described("version"), described("missing").Items<uint64_t>(), described("null_words"), {}, described("fixed").Items<std::string>()};
  for (const Part notation : described("notations").Items()) plan.notations.push_back(static_cast<Notation>(notation.Below(4)));
  Expect(plan.notations.size() == plan.fixed.size(), "an input lacks its notation");
  for (const Part each : described("steps").Items()) {
    Step step{static_cast<Step::Kind>(each("kind").Below(Step::kKinds)), {}, each("size"), each("separator"), each("pattern"),
              each("keys").Items<uint64_t>(), each("numbers").Items<double>(), each("last_raw").IfAny<uint64_t>(), each("is_part"), each("may_lack"),
              {each("changes").Items<double>(), each("offsets").Items<double>()}};
    for (const Part input : each("inputs").Items()) step.inputs.push_back(input.Below(plan.fixed.size()));
    const bool follows_a_part = !plan.steps.empty() && plan.steps.back().is_part;
    Expect((!step.inputs.empty() || (step.kind == Step::kCross && follows_a_part)) && !step.separator.empty(), "a step lacks its inputs");
    Expect(step.pattern.size() < 1000 && (step.zone.offsets.empty() || step.zone.offsets.size() == step.zone.changes.size() + 1), "a time is malformed");
    if (step.kind == Step::kJoin) {
      step.table = ReadTable(each("table"));
      Expect(step.size && step.size <= step.inputs.size() && step.inputs.size() - step.size == !step.table->times.empty() + step.table->columns.size(),
             "a join does not fit its table");
    }
    plan.steps.push_back(std::move(step));
  }
  return plan;
}

}  // namespace slotgraph
