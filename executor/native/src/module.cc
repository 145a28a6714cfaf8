#include <nanobind/nanobind.h>

void BindGathering(nanobind::module_& module);
void BindTables(nanobind::module_& module);
void BindText(nanobind::module_& module);

NB_MODULE(_core, module) {
  BindGathering(module);
  BindTables(module);
  BindText(module);
}
