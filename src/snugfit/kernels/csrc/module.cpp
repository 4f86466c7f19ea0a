// The Python entry points. Pointers arrive as integers, checked by native.py, so nothing links to torch.
#include <Python.h>

#include <new>

#include "kernel.h"

namespace snugfit {
namespace {

// Fastest first.
const InstructionSet* const kInstructionSets[] = {
#if defined(__x86_64__)
    &kAvx512Vnni,
    &kAvx2,
#endif
    &kScalar,
};

const InstructionSet* find(const char* name) {
  for (const InstructionSet* isa : kInstructionSets)
    if (std::strcmp(isa->name, name) == 0 && isa->supported()) return isa;
  PyErr_Format(PyExc_ValueError, "this processor has no %s kernel", name);
  return nullptr;
}

PyObject* py_instruction_sets(PyObject*, PyObject*) {
  PyObject* names = PyList_New(0);
  for (const InstructionSet* isa : kInstructionSets) {
    if (!names || !isa->supported()) continue;
    PyObject* name = PyUnicode_FromString(isa->name);
    if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
    Py_XDECREF(name);
  }
  return names;
}

template <class T>
T* pointer(unsigned long long address) {
  return reinterpret_cast<T*>(static_cast<uintptr_t>(address));
}

PyObject* py_matmul(PyObject*, PyObject* args) {
  const char* name;
  unsigned long long x, y, bias, codes, scales, zeros, channel_scales;
  long long tokens, rows, cols, group_size;
  int bits, float_zeros, dtype, terms, threads;
  if (!PyArg_ParseTuple(args, "s(KKKLiii)(KKKKLLLip)", &name, &x, &y, &bias, &tokens, &dtype, &terms, &threads, &codes,
                        &scales, &zeros, &channel_scales, &rows, &cols, &group_size, &bits, &float_zeros))
    return nullptr;
  const InstructionSet* isa = find(name);
  if (!isa) return nullptr;

  const Weight w{pointer<uint8_t>(codes),
                 pointer<uint16_t>(scales),
                 pointer<void>(zeros),
                 pointer<float>(channel_scales),
                 rows,
                 cols,
                 (cols + kChunkCols - 1) / kChunkCols,
                 (cols + group_size - 1) / group_size,
                 group_size / kChunkCols,
                 bits,
                 float_zeros != 0};
  const Matmul call{pointer<void>(x), pointer<void>(y), pointer<float>(bias), tokens, Dtype{dtype}, terms, threads};
  bool out_of_memory = false;
  Py_BEGIN_ALLOW_THREADS
  try {
    matmul(*isa, w, call);
  } catch (const std::bad_alloc&) {
    out_of_memory = true;
  }
  Py_END_ALLOW_THREADS
  if (out_of_memory) return PyErr_NoMemory();
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"instruction_sets", py_instruction_sets, METH_NOARGS, "Kernels this processor can run, fastest first."},
    {"matmul", py_matmul, METH_VARARGS, "Multiply activations by a packed weight."},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods};

}  // namespace
}  // namespace snugfit

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&snugfit::module); }
