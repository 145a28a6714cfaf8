// Bindings for a growing table's id map, the row cache, copying and drawing rows, and the kernels' FFI handlers.
#include <utility>

#include "base/draws.h"
#include "base/prefetch.h"
#include "bindings/arrays.h"
#include "kernels/kernels.h"
#include "kernels/rounded_products.h"
#include "tables/admission.h"
#include "tables/clock_cache.h"
#include "tables/key_index.h"
#include "tables/update_rules.h"

namespace slotgraph::tables {
namespace {

// to[to_rows] = from[from_rows]. Either may be far larger than the caches.
void CopyRows(Array<float> to, Array<const int32_t> to_rows, Array<const float> from, Array<const int32_t> from_rows) {
  nb::gil_scoped_release release;
  const RowPrefetcher ask_for(to.shape(1));
  const int64_t width = to.shape(1), count = to_rows.size(), distance = ask_for.distance() / 2;
  const auto target = [&](int64_t at) { return to.data() + to_rows.data()[at] * width; };
  const auto source = [&](int64_t at) { return from.data() + from_rows.data()[at] * width; };
  for (int64_t first = 0; first < count + distance; first += distance) {
    for (int64_t at = first; at < std::min(first + distance, count); ++at) ask_for(target(at)), ask_for(source(at));
    for (int64_t at = first - distance; at >= 0 && at < std::min(first, count); ++at) std::copy_n(source(at), width, target(at));
  }
}

class BoundKeyIndex {
 public:
  BoundKeyIndex(Array<uint8_t> records, Array<uint32_t> cells)
      : records_(records),
        cells_(cells),
        index_(reinterpret_cast<Record*>(records.data()), records.size() / sizeof(Record), cells.data(), cells.size()) {}

  KeyIndex* index() { return &index_; }

  void Find(KeyFields fields, Array<int32_t> rows) {
    nb::gil_scoped_release release;
    const Keys keys = KeysOf(fields);
    index_.Find(rows.size(), [&](int64_t at) { return keys.At(at); }, [&](int64_t at, int32_t row) { rows.data()[at] = row; });
  }

  void Add(Array<const int32_t> rows) {
    nb::gil_scoped_release release;
    index_.Add(rows.data(), rows.size());
  }

  void Remove(Array<const int32_t> rows) {
    nb::gil_scoped_release release;
    index_.Remove(rows.data(), rows.size());
  }

 private:
  Array<uint8_t> records_;  // keeps them alive
  Array<uint32_t> cells_;
  KeyIndex index_;
};

// What IdRows.native_fields gives, then a journal's rows and records.
using IdRowsFields = std::tuple<BoundKeyIndex*, Array<int32_t>, Array<int64_t>, Array<int64_t>, Array<int32_t>, Array<uint8_t>>;

IdRows IdRowsOf(const IdRowsFields& fields) {
  const auto& [index, free_rows, extent, sizes, rows, before] = fields;
  return {index->index(), free_rows.data(), extent.data(), sizes.data(), rows.data(), reinterpret_cast<Record*>(before.data())};
}

// Counts and admits the keys of the steps from `step` on. Returns the first step that the maps may be too small for, or
// else the number of steps.
size_t CountAndAdmit(IdRowsFields kept, IdRowsFields waiting, std::tuple<float, double, Array<const uint32_t>> entry,
                     KeyFields keys, Array<const int64_t> edges, Array<const uint32_t> steps, size_t step, Array<bool> admitted) {
  const ReleasedFor released(admitted.size());
  const auto& [least_shows, probability, stream_key] = entry;
  Admitter admitter(IdRowsOf(kept), IdRowsOf(waiting), {least_shows, probability, stream_key.data()}, KeysOf(keys), admitted.data());
  for (const int64_t* edge = edges.data(); step + 1 < edges.size() && admitter.HasRoom(edge[step + 1] - edge[step]); ++step) {
    admitter.Step(edge[step], edge[step + 1], steps.data() + step * steps.shape(1));
  }
  return step;
}

}  // namespace
}  // namespace slotgraph::tables

void BindTables(nb::module_& module) {
  using namespace slotgraph;
  using namespace slotgraph::tables;
  module.def("count_and_admit", &CountAndAdmit, nb::arg("kept").noconvert(), nb::arg("waiting").noconvert(), nb::arg("entry"),
             nb::arg("keys"), nb::arg("edges"), nb::arg("steps"), nb::arg("step"), nb::arg("admitted").noconvert());
  module.def("assign_slots", [](Array<int32_t> slot_of, Array<int32_t> row_of, Array<uint8_t> marks, int64_t hand,
                                Array<const int32_t> rows, Array<int32_t> slots, Array<int32_t> missed, Array<int32_t> displaced) {
    nb::gil_scoped_release release;
    ClockCache cache{slot_of.data(), row_of.data(), marks.data(), static_cast<int64_t>(marks.size()), hand};
    const int64_t misses = cache.Assign(rows.data(), rows.size(), slots.data(), missed.data(), displaced.data());
    return std::pair{misses, cache.hand};
  });
  module.def("copy_rows", &CopyRows, nb::arg("to").noconvert(), nb::arg("to_rows"), nb::arg("from").noconvert(), nb::arg("from_rows"));
  nb::class_<BoundKeyIndex>(module, "KeyIndex")
      .def(nb::init<Array<uint8_t>, Array<uint32_t>>(), nb::arg("records").noconvert(), nb::arg("cells").noconvert())
      .def("find", &BoundKeyIndex::Find, nb::arg("keys").noconvert(), nb::arg("rows").noconvert())
      .def("add", &BoundKeyIndex::Add, nb::arg("rows").noconvert())
      .def("remove", &BoundKeyIndex::Remove, nb::arg("rows").noconvert());
  module.def("draw_rows", [](Array<const uint32_t> keys, Array<const int32_t> slices, Array<const uint64_t> ids,
                             uint32_t first, Array<float> values) {
    DrawRows(keys.data(), slices.data(), ids.data(), ids.size(), first, values.shape(1), values.data());
  });
  module.def("wait_for_mail", [](Array<const int32_t> mailbox) {
    nb::gil_scoped_release release;
    return WaitForMail(mailbox.data());
  });
  module.def("assume_quick_loads", [](bool assumed) { return std::exchange(has_quick_loads, assumed); });
  module.def("has_rounded_products", &HasRoundedProducts);
  module.attr("native_lanes") = NativeLanes();
  module.def("use_lanes", [](int lanes, bool emulated) {
    if (lanes != 4 && lanes != 8 && lanes != 16) throw nb::value_error("vectors have 4, 8 or 16 lanes");
    lanes_in_use = lanes;
    are_lanes_emulated = lanes > (emulated ? 4 : NativeLanes());
  }, nb::arg("lanes"), nb::arg("emulated") = false);

  nb::dict handlers;
  handlers["slotgraph_pull"] = nb::capsule(reinterpret_cast<void*>(SlotgraphPull));
  handlers["slotgraph_decays"] = nb::capsule(reinterpret_cast<void*>(SlotgraphDecays));
  handlers["slotgraph_row_gradients"] = nb::capsule(reinterpret_cast<void*>(SlotgraphRowGradients));
  handlers["slotgraph_check_row_gradients"] = nb::capsule(reinterpret_cast<void*>(SlotgraphCheckRowGradients));
  handlers["slotgraph_push"] = nb::capsule(reinterpret_cast<void*>(SlotgraphPush));
  handlers["slotgraph_reserve"] = nb::capsule(reinterpret_cast<void*>(SlotgraphReserve));
  handlers["slotgraph_sums_of_squares"] = nb::capsule(reinterpret_cast<void*>(SlotgraphSumsOfSquares));
  handlers["slotgraph_update_dense"] = nb::capsule(reinterpret_cast<void*>(SlotgraphUpdateDense));
  handlers["slotgraph_attend"] = nb::capsule(reinterpret_cast<void*>(SlotgraphAttend));
  handlers["slotgraph_attention"] = nb::capsule(reinterpret_cast<void*>(SlotgraphAttention));
  handlers["slotgraph_attention_gradient"] = nb::capsule(reinterpret_cast<void*>(SlotgraphAttentionGradient));
  handlers["slotgraph_layer"] = nb::capsule(reinterpret_cast<void*>(SlotgraphLayer));
  handlers["slotgraph_layer_gradient"] = nb::capsule(reinterpret_cast<void*>(SlotgraphLayerGradient));
  handlers["slotgraph_mirrored_products"] = nb::capsule(reinterpret_cast<void*>(SlotgraphMirroredProducts));
  handlers["slotgraph_mirrored_products_gradient"] = nb::capsule(reinterpret_cast<void*>(SlotgraphMirroredProductsGradient));
  handlers["slotgraph_moments"] = nb::capsule(reinterpret_cast<void*>(SlotgraphMoments));
  handlers["slotgraph_moments_gradient"] = nb::capsule(reinterpret_cast<void*>(SlotgraphMomentsGradient));
  handlers["slotgraph_run_in_lanes"] = nb::capsule(reinterpret_cast<void*>(SlotgraphRunInLanes));
  handlers["slotgraph_take_items"] = nb::capsule(reinterpret_cast<void*>(SlotgraphTakeItems));
  handlers["slotgraph_combine_items"] = nb::capsule(reinterpret_cast<void*>(SlotgraphCombineItems));
  handlers["slotgraph_recur"] = nb::capsule(reinterpret_cast<void*>(SlotgraphRecur));
  handlers["slotgraph_recur_gradient"] = nb::capsule(reinterpret_cast<void*>(SlotgraphRecurGradient));
  handlers["slotgraph_widen"] = nb::capsule(reinterpret_cast<void*>(SlotgraphWiden));
  handlers["slotgraph_narrow"] = nb::capsule(reinterpret_cast<void*>(SlotgraphNarrow));
  handlers["slotgraph_unpack"] = nb::capsule(reinterpret_cast<void*>(SlotgraphUnpack));
  handlers["slotgraph_publish"] = nb::capsule(reinterpret_cast<void*>(SlotgraphPublish));
  module.attr("ffi_handlers") = handlers;

  nb::dict rules;
  ForEachRule([&](int number, auto rule) { rules[decltype(rule)::kName] = number; });
  module.attr("update_rules") = rules;
}
