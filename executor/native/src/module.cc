#include <nanobind/nanobind.h>

void BindBags(nanobind::module_& module);
void BindGathering(nanobind::module_& module);
void BindTables(nanobind::module_& module);
void BindText(nanobind::module_& module);

NB_MODULE(_core, module) {
  BindBags(module);
  BindGathering(module);
  BindTables(module);
  BindText(module);
}
