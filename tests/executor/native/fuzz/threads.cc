// Scores, ranks, takes events and updates one model from several threads, for some seconds. It is for TSan.
#include <chrono>
#include <fstream>
#include <iterator>
#include <thread>

#include "library/interface.h"

using namespace slotgraph;

int main(int, char** arguments) {
  const auto check = [](const slotgraph_result* result) { result->status ? (std::puts(result->text), std::abort()) : slotgraph_free(result); };
  const auto until = std::chrono::steady_clock::now() + std::chrono::seconds(std::atoi(arguments[1]));
  const std::string json(std::istreambuf_iterator<char>(std::ifstream("rows.json").rdbuf()), {}), first = json.substr(1, json.find('}'));
  std::string many = "[";
  for (int at = 0; at < 300; ++at) many += "{\"item\": " + std::to_string(at % 9) + (at < 299 ? "}," : "}]");
  const slotgraph_rows rows{json.data(), json.size()}, context{first.data(), first.size()}, candidates{many.data(), many.size()};
  slotgraph_model* model;
  check(slotgraph_open(".", 0, &model));
  const std::function<void(int)> calls[] = {
      [&](int) { check(slotgraph_score(model, &rows)), check(slotgraph_describe(model)); },
      [&](int) { check(slotgraph_rank(model, &context, &candidates)); },
      [&](int) {  // as the Predictor does, with helper threads
        const auto version = model->Current();
        Rows shared(version->encoder->columns), own(version->encoder->columns, &shared);
        shared.is_context = true;
        const JsonDocument held[] = {ReadJsonRows(first, &shared), ReadJsonRows(many, &own)};
        version->Score(version->Encode(own, {}, true), own.size, {true, 2});
      },
      [&](int turn) {
        const std::string event = "{\"event_id\": " + std::to_string(turn / 2) + ", \"user\": 1, \"item\": 2, \"click\": " + std::to_string(turn % 2) +
                                  ", \"time\": " + std::to_string(1700000400 + turn % 5000 / 50) + "}";
        const slotgraph_rows events{event.data(), event.size()};
        check(slotgraph_observe(model, &events));
      },
      [&](int turn) { check(slotgraph_update(model, turn % 2 ? "." : "delta.slotgraph")), std::this_thread::sleep_for(std::chrono::milliseconds(300)); },
  };
  std::vector<std::thread> threads;
  for (const int call : {0, 0, 1, 2, 2, 3, 3, 4}) {
    threads.emplace_back([&, call] {
      for (int turn = 0; std::chrono::steady_clock::now() < until; ++turn) calls[call](turn);
    });
  }
  for (std::thread& thread : threads) thread.join();
  slotgraph_close(model);
  std::puts("no race was found");
}
