// What a served model knows of earlier events. Any number of threads may read it while others add events.
#pragma once

#include <deque>
#include <set>
#include <shared_mutex>

#include "scoring/events/counters.h"
#include "scoring/events/histories.h"

namespace slotgraph {

// What became of some events.
struct Observed {
  int64_t counted = 0;
  int64_t repeated = 0;  // their ids were known; they may have brought a label
  int64_t too_old = 0;   // they are before the model's watermark, or before the ids that are remembered
};

class LiveState {
 public:
  // `scoring` encodes the rows that are scored, and `observing` the events.
  LiveState(Part described, const RowEncoder& scoring, const RowEncoder& observing);

  // Adds the counters to the scored rows' columns, and the stored items to their histories.
  void Complete(std::vector<Column>* columns, int64_t rows) const;

  // Reads events from their columns, or refuses all of them. `now` is the time by the clock.
  std::vector<Event> Read(const std::vector<Column>& columns, int64_t rows, double now) const;
  // `is_counted` is null, or has room for a flag for each event.
  Observed Add(std::vector<Event> events, bool* is_counted = nullptr);

  double watermark() const { return ReadLock(), watermark_; }
  std::vector<Histories::Item> LiveItems(uint64_t user) const { return ReadLock(), histories_.value().Live(user); }

  const double stored_watermark;
  const std::string counters_feed;  // empty if it has no counters

 private:
  std::shared_lock<std::shared_mutex> ReadLock() const;
  double Earliest() const;
  void LoadWaiting(Part described);
  void Add(Event event, Observed* observed);
  void AssumeNegatives();
  void Update(Event& known, const Event& news);
  void Advance(double watermark);
  void Fold(Event& event, bool is_delayed);
  void Forget();

  const EventReader queries_, events_;
  const int64_t width_, history_field_;
  const double delay_, clock_lead_;
  const bool has_binary_label_;
  std::deque<Counter> counters_;
  std::optional<Histories> histories_;

  double watermark_, forgotten_until_ = -INFINITY;
  Timeline timeline_;
  size_t waiting_ = 0;
  std::unordered_map<uint64_t, Event*> by_id_;
  std::set<std::vector<uint64_t>> at_watermark_;  // the keys of the stored events of that time
  std::unordered_map<uint64_t, Event> early_;               // labels that came before their events
  std::deque<uint64_t> early_order_;
  bool has_labels_ = false;

  mutable std::mutex turnstile_;  // a waiting writer holds it, so that readers can't keep it out for ever
  mutable std::shared_mutex mutex_;
};

}  // namespace slotgraph
