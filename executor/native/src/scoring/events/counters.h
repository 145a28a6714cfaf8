// A model's counters while it serves: the stored state, with the events since then folded over it. Reference:
// executor/data/events/counters.py, which runs the same folds on a whole log.
#pragma once

#include <map>
#include <mutex>

#include "scoring/events/event.h"

namespace slotgraph {

// The events that are waiting or remembered, by time. Simultaneous ones are in the order of their arrival.
using Timeline = std::multimap<double, Event>;

class Counter {
 public:
  // `described` is this counter's, and `shared` is what all of them have in common.
  Counter(Part described, Part shared, size_t number, std::array<size_t, 3> sizes);

  // Makes an event wait under its key, until it is folded in with the delay.
  void Hold(const Event& event);

  // Folds an event into the streams that have the delay, or into the others.
  void Fold(const Event& event, bool is_delayed);

  // Makes the delayed streams take back the outcomes of an event that they have, in favour of its new ones.
  void Correct(const Event& before, const Event& after);

  // Writes what a query sees, with the waiting events that are in view at its time. Any number of threads may call it.
  void Read(const Event& query, bool sees_nothing, double watermark, const Timeline& timeline, float* seen) const;

  // Ends a change: drops what queries have worked out, and each time that the keys have doubled, the expired ones.
  void Settle();

  size_t keys() const { return slots_.size(); }

 private:
  enum Source { kEvents, kLabels, kPositives, kColumn, kSources };

  struct Stream {
    Source source;
    std::vector<size_t> columns;
    std::vector<double> rates;  // none for the latest values
    double prior, clock;
    int64_t means, shares, recency, same;
    size_t start, width;  // within a key's state
    Span<double> stored;

    bool is_delayed() const { return source != kEvents; }
  };

  struct Slot {
    std::vector<double> state;
    std::vector<const Event*> waiting;  // by time, from `first` on
    size_t first = 0;
  };

  // A key's state after its first `count` waiting events, which a later query can go on from.
  struct Progress {
    size_t count = 0;
    std::vector<double> state;
  };

  void CopyStored(uint64_t key, double* state) const;
  Slot& SlotOf(uint64_t key);
  std::pair<double, double> WeightAndValue(const Stream& stream, const Event& event) const;
  template <typename Use>
  void WithFolder(const Stream& stream, double* state, double* clock, const Event& event, double weight, double value, float* seen, Use use) const;
  void Add(const Stream& stream, double* state, double* clock, const Event& event, std::pair<double, double> weighed) const;
  void AddInView(const Slot& slot, const Stream& stream, const Event& query, double watermark, double* state, double* clock) const;

  size_t number_, width_ = 0, kept_ = 0;
  double delay_, expiry_, unit_, mean_, deviation_;
  std::vector<Stream> streams_;
  std::shared_ptr<const IdMap> stored_;
  std::unordered_map<uint64_t, Slot> slots_;  // the keys that have changed, or that have waiting events
  mutable std::map<std::pair<const Slot*, const Stream*>, Progress> progress_;
  mutable std::mutex progress_mutex_;
};

}  // namespace slotgraph
