// slotgraph-score: prints a line of scores for each line of JSON, as `slotgraph predict` does.
#include <cstdio>
#include <iostream>

#include "library/interface.h"
#include "text/score_text.h"
#include "text/unicode.h"

namespace slotgraph {
namespace {

constexpr char kUsage[] =
    "usage: slotgraph-score DIR [DELTA]... < rows.jsonl\n"
    "Prints a line of scores for each row. DIR is what `slotgraph export --to native` wrote.\n";

// An id stays on its own line and in its own column, whatever it holds.
std::string IdOf(const Column& ids, int64_t row) {
  std::string id;
  row *= ids.examples() > 1;
  for (int64_t at = ids.Start(row); at < ids.Start(row + 1); ++at) {
    const char c = ids.values.integers()[at];
    c == '\t' ? id += "\\t" : c == '\n' ? id += "\\n" : c == '\r' ? id += "\\r" : id += c;
  }
  return id + '\t';
}

std::string LinesFor(const Model& model, const std::string& json, int64_t id_field) {
  Rows rows(model.encoder->columns);
  const JsonDocument held = ReadJsonRows(json, &rows);
  if (!rows.size) return "";
  const std::vector<Column> encoded = model.Encode(rows, {}, true);
  const std::vector<float> scores = SideBySide(model.Score(encoded, rows.size, {}), rows.size);
  std::string lines;
  for (size_t row = 0, width = scores.size() / rows.size; row < rows.size; ++row) {
    lines += (id_field < 0 ? "" : IdOf(encoded[id_field], row)) + ScoreLines(scores.data() + row * width, 1, width);
  }
  return lines;
}

int Main(int count, char** arguments) {
  std::shared_ptr<const Model> model;
  std::string about, line;
  size_t number = 0;
  try {
    for (int at = 1; at < count; ++at) model = OpenModel(arguments[at], false, model.get(), &about);
    const int64_t id_field = model->encoder->Find(Description(about, {}).root()("id").IfAny<std::string>().value_or(""));
    std::ios::sync_with_stdio(false);
    std::cin.tie(nullptr);
    while (std::getline(std::cin, line)) {
      ++number;
      if (line.find_first_not_of(" \t\r") != line.npos) std::cout << LinesFor(*model, line, id_field);
      // A program that talks to this one through pipes gets each answer at once.
      if (!std::cin.rdbuf()->in_avail()) std::cout.flush();
    }
  } catch (const std::exception& error) {
    std::cout.flush();
    std::fprintf(stderr, "error: %s%s\n", number ? ("line " + std::to_string(number) + ": ").c_str() : "", AsUtf8(error.what()).c_str());
    return 1;
  }
  if (std::cout.flush()) return 0;
  return std::fputs("error: cannot write the scores\n", stderr), 1;
}

}  // namespace
}  // namespace slotgraph

int main(int count, char** arguments) {
  if (count > 1 && arguments[1][0] != '-') return slotgraph::Main(count, arguments);
  const bool is_asked = count > 1 && (std::string_view(arguments[1]) == "--help" || std::string_view(arguments[1]) == "-h");
  return std::fputs(slotgraph::kUsage, is_asked ? stdout : stderr), is_asked ? 0 : 2;
}
