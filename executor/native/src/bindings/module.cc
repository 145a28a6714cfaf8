// The entry point of the `_core` extension module, which registers all the bindings.
#include <nanobind/nanobind.h>

#include <cstdlib>

void BindBags(nanobind::module_& module);
void BindFeatures(nanobind::module_& module);
void BindScoring(nanobind::module_& module);
void BindFolds(nanobind::module_& module);
void BindMerging(nanobind::module_& module);
void BindRecords(nanobind::module_& module);
void BindSearch(nanobind::module_& module);
void BindShards(nanobind::module_& module);
void BindTables(nanobind::module_& module);
void BindText(nanobind::module_& module);

NB_MODULE(_core, module) {
  nanobind::set_leak_warnings(false);  // the command line leaves its objects to the system at exit
  // Reads SLOTGRAPH_NATIVE. Every step checks it several times, and os.environ takes twenty times as long.
  module.def("setting", [] { const char* value = std::getenv("SLOTGRAPH_NATIVE"); return value ? value : ""; });
  BindBags(module);
  BindFeatures(module);
  BindScoring(module);
  BindFolds(module);
  BindMerging(module);
  BindRecords(module);
  BindSearch(module);
  BindShards(module);
  BindTables(module);
  BindText(module);
}
