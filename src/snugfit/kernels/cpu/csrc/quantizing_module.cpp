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

PyObject* py_round_stage(PyObject*, PyObject* args) {
  Rounding r;
  if (!PyArg_ParseTuple(args, "(O&O&O&O&O&O&O&O&O&)(LLLLLL)ip(O&O&O&iipiffifff)", address, &r.weights, address,
                        &r.shifts, address, &r.columns, address, &r.carry, address, &r.costs, address, &r.codes,
                        address, &r.scales, address, &r.zeros, address, &r.block_scales, &r.rows, &r.cols,
                        &r.group_cols, &r.groups, &r.block_groups, &r.blocks, &r.size, &r.searches, address,
                        &r.shrinks, address, &r.levels, address, &r.level_codes, &r.tries, &r.max_code, &r.mins,
                        &r.symmetry, &r.ends[0], &r.ends[1], &r.mantissa, &r.least_scale, &r.most_scale,
                        &r.smallest_step))
    return nullptr;
  double cost = 0;
  PyObject* done = without_gil([&] { return cost = round_stage(r), true; });
  Py_XDECREF(done);
  return done ? PyFloat_FromDouble(cost) : nullptr;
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
    {"round_stage", py_round_stage, METH_VARARGS, "Search some groups' scales, and round them with error feedback."},
#if defined(__x86_64__)
    {"int16_input_bytes", py_int16_input_bytes, METH_VARARGS, "The size of what int16_inputs writes."},
    {"int16_inputs", py_int16_inputs, METH_VARARGS, "Round activations for int16_product, with AVX2."},
    {"int16_product", py_int16_product, METH_VARARGS, "Multiply them by a dense weight, with AVX2."},
#endif
    {},
};

}  // namespace snugfit
