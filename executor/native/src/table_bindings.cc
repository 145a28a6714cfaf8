#include <nanobind/nanobind.h>

void BindTables(nanobind::module_& module) {}
