// The Python entry points of quantizing.h. Pointers arrive as integers, checked in Python.
#include <Python.h>

#include <new>

#include "quantizing.h"

namespace snugfit {
namespace {

// Converters for PyArg_ParseTuple's O&.
int address(PyObject* number, void* out) {
  *static_cast<void**>(out) = PyLong_AsVoidPtr(number);
  return !PyErr_Occurred();
}

// `work` says whether it had enough memory.
template <class Work>
PyObject* without_gil(Work work) {
  bool done = false;
  Py_BEGIN_ALLOW_THREADS
  try {
    done = work();
  } catch (const std::bad_alloc&) {
  }
  Py_END_ALLOW_THREADS
  return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

PyObject* py_round_groups(PyObject*, PyObject* args) {
  Rounding r;
  if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&LLLii", address, &r.weights, address, &r.importance, address, &r.shrinks,
                        address, &r.codes, address, &r.scales, address, &r.zeros, &r.rows, &r.cols, &r.group_cols,
                        &r.tries, &r.max_code))
    return nullptr;
  return without_gil([&] { return round_groups(r), true; });
}

#if defined(__x86_64__)
int rows(PyObject* tuple, void* out) {
  Rows& m = *static_cast<Rows*>(out);
  int dtype = 0;
  const int parsed = PyArg_ParseTuple(tuple, "O&LLLi", address, &m.values, &m.count, &m.cols, &m.stride, &dtype);
  return m.dtype = static_cast<Dtype>(dtype), parsed;
}

PyObject* py_int16_input_bytes(PyObject*, PyObject* args) {
  int64_t tokens, cols;
  return PyArg_ParseTuple(args, "LL", &tokens, &cols) ? PyLong_FromLongLong(int16_input_bytes(tokens, cols)) : nullptr;
}

PyObject* py_int16_inputs(PyObject*, PyObject* args) {
  Rows x;
  uint8_t* packed;
  if (!PyArg_ParseTuple(args, "O&O&", rows, &x, address, &packed)) return nullptr;
  return without_gil([&] { return int16_inputs(x, packed), true; });
}

PyObject* py_int16_product(PyObject*, PyObject* args) {
  Rows w, y;
  uint8_t* packed;
  int reversed;
  if (!PyArg_ParseTuple(args, "O&O&pO&", address, &packed, rows, &w, &reversed, rows, &y)) return nullptr;
  return without_gil([&] { return int16_product(packed, w, reversed, y); });
}
#endif

}  // namespace

PyMethodDef quantizing_methods[] = {
    {"round_groups", py_round_groups, METH_VARARGS, "Search each group's clipping range, and round to it."},
#if defined(__x86_64__)
    {"int16_input_bytes", py_int16_input_bytes, METH_VARARGS, "The size of what int16_inputs writes."},
    {"int16_inputs", py_int16_inputs, METH_VARARGS, "Round activations for int16_product, with AVX2."},
    {"int16_product", py_int16_product, METH_VARARGS, "Multiply them by a dense weight, with AVX2."},
#endif
    {},
};

}  // namespace snugfit
