#include <nanobind/nanobind.h>

void BindText(nanobind::module_& module) {}
