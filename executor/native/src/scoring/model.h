// One version of a model, from raw rows to scores. The C library and the Python Predictor both score through it.
#pragma once

#include "scoring/events/live_state.h"

namespace slotgraph {

class Model {
 public:
  // `owner` keeps the description's arrays alive. A delta's tables lie over the `earlier` version's.
  Model(Part described, std::shared_ptr<const void> owner, const Model* earlier = nullptr);

  // Returns the encoder's fields for these rows, with their histories, and then any counters.
  std::vector<Column> Encode(const Rows& rows, const Effort& effort, bool explains) const;

  // Returns the program's outputs for what Encode gave.
  std::vector<Column> Score(std::vector<Column> encoded, int64_t rows, const Effort& effort) const;

  std::string identity;
  Tables tables;
  std::optional<Program> program;  // none if XLA runs it
  std::optional<RowEncoder> encoder, observer;
  std::unique_ptr<LiveState> live;  // null unless it has counters or histories

 private:
  std::shared_ptr<const void> owner_;
  std::vector<size_t> sources_;  // each feed's place among the encoded columns
};

// Reads a file that executor/export/native/model_file.py wrote: a whole model, or a delta that follows `base`.
// Unless it is mapped `in_place`, it is mapped from a private copy, which nothing can write over.
std::shared_ptr<const Model> OpenModel(const std::string& path, bool in_place, const Model* base, std::string* about);

// As OpenModel, for the content of such a file, which `owner` keeps alive.
std::shared_ptr<const Model> ReadModel(std::string_view content, std::shared_ptr<const void> owner, const Model* base, std::string* about);

// Returns the checksum of such a file's content after its header. `bytes` must be a multiple of 32.
uint64_t Checksum(const char* data, size_t bytes);

}  // namespace slotgraph
