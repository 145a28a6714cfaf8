// Takes a description from Python: an executor/native/description.py's Described.
#pragma once

#include "base/description.h"
#include "bindings/numpy_arrays.h"

namespace slotgraph {

// It keeps the arrays alive.
class Described : public Description {
 public:
  explicit Described(nb::object described) : Description(nb::cast<std::string>(described.attr("json")), BlobsOf(described)), held_(described) {}

 private:
  static std::vector<Blob> BlobsOf(nb::handle described) {
    std::vector<Blob> blobs;
    for (const nb::handle each : described.attr("arrays")) {
      // A vocabulary never changes once it is made, so it is read without its lock.
      if (SharedIdMap* shared; nb::try_cast(each, shared)) {
        blobs.push_back({shared->map.keys().data(), shared->map.keys().size() * sizeof(uint64_t), &shared->map});
      } else {
        const auto array = nb::cast<nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>>(each, false);
        blobs.push_back({array.data(), array.nbytes()});
      }
    }
    return blobs;
  }

  nb::object held_;
};

}  // namespace slotgraph
