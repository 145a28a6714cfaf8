// Reads cells from a request's Python values. Reference: executor/data/python/typed_parts.py and executor/data/rows.py.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "features/cells.h"

namespace slotgraph {

// Appends one value's word. Subclasses are left to the reference, as they may print differently.
inline bool AppendScalar(PyObject* value, Cells* column) {
  uint64_t word = 0;
  if (PyUnicode_CheckExact(value)) {
    Py_ssize_t size;
    const char* text = PyUnicode_AsUTF8AndSize(value, &size);
    if (!text) return PyErr_Clear(), false;
    word = column->Word(std::string_view(text, size));
  } else if (PyBool_Check(value)) {
    word = column->Word(value == Py_True ? "true" : "false");
  } else if (PyLong_CheckExact(value)) {
    int overflow;
    const int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
    word = overflow ? column->Word(PyLong_AsUnsignedLongLong(value)) : column->Word(number);
    if (PyErr_Occurred()) return PyErr_Clear(), false;
    column->has_numbers = true;
  } else if (PyFloat_CheckExact(value)) {
    word = column->Word(PyFloat_AS_DOUBLE(value));
    column->has_numbers = true;
  } else if (value != Py_None) {
    return false;
  }
  column->words.push_back(word);
  return true;
}

inline bool IsList(PyObject* value) { return PyList_CheckExact(value) || PyTuple_CheckExact(value); }

// Reads Python values into a column. The column points into their text, so the GIL must be held while it is used.
inline bool ReadPython(PyObject* const* values, size_t rows, Cells* column) {
  bool has_lists = false;
  for (size_t row = 0; row < rows; ++row) has_lists |= IsList(values[row]);
  if (has_lists) column->offsets.assign(1, 0);
  for (size_t row = 0; row < rows; ++row) {
    PyObject* value = values[row];
    if (!has_lists) {
      if (!AppendScalar(value, column)) return false;
      continue;
    }
    if (value != Py_None && !IsList(value)) return false;
    for (Py_ssize_t at = 0; value != Py_None && at < PySequence_Fast_GET_SIZE(value); ++at) {
      PyObject* item = PySequence_Fast_GET_ITEM(value, at);
      // Arrow would find one type for the items of a mixed list.
      if (Py_TYPE(item) != Py_TYPE(PySequence_Fast_GET_ITEM(value, 0)) || !AppendScalar(item, column)) return false;
    }
    if (column->words.size() > INT32_MAX) return false;
    column->offsets.push_back(column->words.size());
  }
  return true;
}

// Transposes dicts into a tuple of values for each key. Returns None unless all rows are plain dicts with every key.
inline nanobind::object DictColumns(nanobind::tuple rows, nanobind::tuple keys) {
  namespace nb = nanobind;
  PyObject** const first = PySequence_Fast_ITEMS(rows.ptr());
  if (!std::all_of(first, first + rows.size(), [](PyObject* row) { return PyDict_CheckExact(row); })) return nb::none();
  std::vector<nb::object> columns;
  for (size_t at = 0; at < keys.size(); ++at) {
    if (!columns.emplace_back(nb::steal(PyTuple_New(rows.size())))) throw nb::python_error();
  }
  for (size_t row = 0; row < rows.size(); ++row) {
    Py_ssize_t place = 0;
    for (size_t at = 0; at < columns.size(); ++at) {
      // Rows usually share their keys, in one order, and walking a dict is quicker than searching it.
      PyObject *const wanted = PyTuple_GET_ITEM(keys.ptr(), at), *key, *value;
      if (!PyDict_Next(first[row], &place, &key, &value) || key != wanted) value = PyDict_GetItemWithError(first[row], wanted);
      if (!value) return PyErr_Clear(), nb::none();
      PyTuple_SET_ITEM(columns[at].ptr(), row, Py_NewRef(value));
    }
  }
  return nb::cast(columns);
}

}  // namespace slotgraph
