#include <nanobind/nanobind.h>

void BindTables(nanobind::module_& module);
void BindText(nanobind::module_& module);

NB_MODULE(_core, module) {
  BindTables(module);
  BindText(module);
}
