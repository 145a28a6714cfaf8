// A libFuzzer target for native models. It forges the checksum, so a model must be refused or else be harmless.
#include <fstream>
#include <iterator>
#include <random>

#include "library/interface.h"

using namespace slotgraph;

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

// Most changes keep the file's layout, and put another small number in the place of one in its JSON.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  std::minstd_rand random(seed);
  uint64_t json[2] = {};
  if (size > 80) std::memcpy(json, data + 64, sizeof json);
  if (!json[1] || json[0] > size || json[1] > size - json[0] || random() % 8 == 0) return LLVMFuzzerMutate(data, size, most);
  const auto is_digit = [](uint8_t c) { return c >= '0' && c <= '9'; };
  uint8_t *const end = data + json[0] + json[1], *first = std::find_if(end - 1 - random() % json[1], end, is_digit), *last = std::find_if_not(first, end, is_digit);
  const std::string numbers[] = {"0", "1", "-1", std::to_string(random() % 10), std::to_string(random() % 300), std::string(last - first, '9')};
  const std::string& number = numbers[random() % 6];
  if (number.size() <= static_cast<size_t>(last - first)) std::fill(std::copy(number.begin(), number.end(), first), last, ' ');
  return size;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static std::string about;
  static const auto base = OpenModel(".", true, nullptr, &about);
  static const std::string json(std::istreambuf_iterator<char>(std::ifstream("rows.json").rdbuf()), {});
  if (size < 96) return 0;
  const auto file = std::make_shared<std::vector<uint64_t>>(size / 32 * 4);
  const std::string_view content(reinterpret_cast<char*>(file->data()), 8 * file->size());
  std::memcpy(file->data(), data, content.size());
  (*file)[3] = Checksum(content.data() + 64, content.size() - 64), (*file)[4] = content.size();
  slotgraph_model model;
  try {
    model.current = ReadModel(content, file, base.get(), &about);
  } catch (const Failure&) {
    return 0;
  }
  const std::string first = json.substr(1, json.find('}'));
  const slotgraph_rows rows{json.data(), json.size()}, context{first.data(), first.size()}, candidates{R"([{"item": 2}, {"item": 3}])", 26};
  for (const slotgraph_result* result : {slotgraph_score(&model, &rows), slotgraph_observe(&model, &rows), slotgraph_rank(&model, &context, &candidates)}) slotgraph_free(result);
  return 0;
}
