#include <nanobind/nanobind.h>

#include <cstdlib>

void BindBags(nanobind::module_& module);
void BindFeatures(nanobind::module_& module);
void BindGathering(nanobind::module_& module);
void BindMeans(nanobind::module_& module);
void BindMerging(nanobind::module_& module);
void BindRecords(nanobind::module_& module);
void BindShards(nanobind::module_& module);
void BindTables(nanobind::module_& module);
void BindText(nanobind::module_& module);

NB_MODULE(_core, module) {
  nanobind::set_leak_warnings(false);  // the command line leaves its objects to the system at exit
  // Every step asks several times, and os.environ takes twenty times as long to answer.
  module.def("setting", [] { const char* value = std::getenv("SLOTGRAPH_NATIVE"); return value ? value : ""; });
  BindBags(module);
  BindFeatures(module);
  BindGathering(module);
  BindMeans(module);
  BindMerging(module);
  BindRecords(module);
  BindShards(module);
  BindTables(module);
  BindText(module);
}
