// What the C interface keeps behind its opaque model.
#pragma once

#include "library/slotgraph.h"
#include "scoring/model.h"

struct slotgraph_model {
  std::shared_ptr<const slotgraph::Model> Current() {
    const std::lock_guard lock(swapping);
    return current;
  }

  std::shared_ptr<const slotgraph::Model> current;
  std::string about;
  bool in_place = false;
  std::mutex swapping, updating;
};

namespace slotgraph {

// Returns each row's outputs, one after another.
std::vector<float> SideBySide(const std::vector<Column>& outputs, int64_t rows);

}  // namespace slotgraph
