// The Python entry points. Pointers arrive as integers, checked in Python, so nothing links to torch.
#include <Python.h>

#include <cerrno>
#include <new>

#include "block.h"

namespace snugfit {
namespace {

// Fastest first.
const InstructionSet* const kInstructionSets[] = {
#if defined(__x86_64__)
    &kAvx512Vnni,
    &kAvx2,
#elif defined(__aarch64__)
    &kNeon,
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

// Converters for PyArg_ParseTuple's O&.
int address(PyObject* number, void* out) {
  *static_cast<void**>(out) = PyLong_AsVoidPtr(number);
  return !PyErr_Occurred();
}

int vector(PyObject* tuple, void* out) {
  return PyArg_ParseTuple(tuple, "O&i", address, &static_cast<Vector*>(out)->values, &static_cast<Vector*>(out)->dtype);
}

int instruction_set(PyObject* text, void* out) {
  const char* name = PyUnicode_AsUTF8AndSize(text, nullptr);
  return name && (*static_cast<const InstructionSet**>(out) = find(name));
}

// Weights and blocks are described once, and Python keeps the description as opaque bytes.
template <class T>
PyObject* sealed(const T& value) {
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(&value), sizeof value);
}

template <class T>
int unsealed(PyObject* bytes, void* out) {
  if (PyBytes_Size(bytes) != sizeof(T)) return PyErr_SetString(PyExc_TypeError, "not a description"), 0;
  return std::memcpy(out, PyBytes_AsString(bytes), sizeof(T)), 1;
}

template <class Work>
PyObject* without_gil(Work work) {
  int fault;
  Py_BEGIN_ALLOW_THREADS
  fault = work();
  Py_END_ALLOW_THREADS
  if (!fault) Py_RETURN_NONE;
  if (fault == ENOMEM) return PyErr_NoMemory();
  if (fault == kCutShort) return PyErr_SetNone(PyExc_EOFError), nullptr;
  errno = fault;
  return PyErr_SetFromErrno(PyExc_OSError);
}

PyObject* py_weight(PyObject*, PyObject* args) {
  Weight w{};
  int64_t group_cols;
  int float_zeros;
  if (!PyArg_ParseTuple(args, "O&O&O&O&LLLipi", address, &w.codes, address, &w.scales, address, &w.zeros, address,
                        &w.channel_scales, &w.rows, &w.cols, &group_cols, &w.bits, &float_zeros, &w.file))
    return nullptr;
  w.chunks = ceil_div(w.cols, kChunkCols), w.groups = ceil_div(w.cols, group_cols);
  w.chunks_per_group = group_cols / kChunkCols, w.float_zeros = float_zeros;
  return sealed(w);
}

PyObject* py_stream(PyObject*, PyObject* args) try {
  PyObject* ranges;
  int slots;
  if (!PyArg_ParseTuple(args, "O!i", &PyList_Type, &ranges, &slots)) return nullptr;
  std::vector<Range> schedule(PyList_Size(ranges));
  for (Range& r : schedule)
    if (!PyArg_ParseTuple(PyList_GetItem(ranges, &r - schedule.data()), "iLL", &r.file, &r.offset, &r.nbytes))
      return nullptr;
  const auto destroy = [](PyObject* capsule) { delete static_cast<Stream*>(PyCapsule_GetPointer(capsule, "stream")); };
  return PyCapsule_New(new Stream(std::move(schedule), slots), "stream", destroy);
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
}

PyObject* py_streamed(PyObject*, PyObject* args) {
  Weight w;
  PyObject* capsule;
  if (!PyArg_ParseTuple(args, "O&OLL", unsealed<Weight>, &w, &capsule, &w.first_slab, &w.slab_tiles)) return nullptr;
  w.stream = static_cast<Stream*>(PyCapsule_GetPointer(capsule, "stream"));
  return w.stream ? sealed(w) : nullptr;
}

PyObject* py_matmul(PyObject*, PyObject* args) {
  const InstructionSet* isa;
  Product p;
  Matmul call;
  if (!PyArg_ParseTuple(args, "O&O&O&O&O&Lii", instruction_set, &isa, unsealed<Weight>, &p.w, vector, &p.bias, address,
                        &call.x, address, &p.y, &call.tokens, &call.dtype, &call.threads))
    return nullptr;
  call.x_stride = p.w.cols, call.y_stride = p.w.rows;
  return without_gil([&] { return matmul(*isa, call, &p, 1); });
}

PyObject* py_look_up(PyObject*, PyObject* args) {
  Weight w;
  int64_t *ids, count;
  float* out;
  if (!PyArg_ParseTuple(args, "O&O&LO&", unsealed<Weight>, &w, address, &ids, &count, address, &out)) return nullptr;
  for (int64_t i = 0; i < count; ++i)
    if (ids[i] < 0 || ids[i] >= w.rows) return PyErr_Format(PyExc_IndexError, "there is no row %ld", long(ids[i]));
  return without_gil([&] { return look_up(w, ids, count, out), 0; });
}

PyObject* py_add_reversed(PyObject*, PyObject* args) {
  Weight w;
  Matmul call;
  float* y;
  if (!PyArg_ParseTuple(args, "O&O&LO&Lii", unsealed<Weight>, &w, address, &call.x, &call.x_stride, address, &y,
                        &call.tokens, &call.dtype, &call.threads))
    return nullptr;
  call.y_stride = w.cols;
  return without_gil([&] { return add_reversed(w, call, y); });
}

PyObject* py_dequantize(PyObject*, PyObject* args) {
  Weight w;
  float* out;
  int64_t stride;
  int threads;
  if (!PyArg_ParseTuple(args, "O&O&Li", unsealed<Weight>, &w, address, &out, &stride, &threads)) return nullptr;
  return without_gil([&] { return dequantize(w, out, stride, threads), 0; });
}

PyObject* py_block(PyObject*, PyObject* args) {
  Block b{};
  PyObject *projections, *norms;
  if (!PyArg_ParseTuple(args, "O!O!LLLiiif", &PyList_Type, &projections, &PyList_Type, &norms, &b.hidden, &b.inner,
                        &b.stride, &b.heads, &b.kv_heads, &b.head_size, &b.scaling))
    return nullptr;
  for (int i = 0; i < kProjections; ++i) {
    auto& p = b.projections[i];
    PyObject *item = PyList_GetItem(projections, i), *weight;
    if (!item || !PyArg_ParseTuple(item, "OO&LL", &weight, vector, &p.bias, &p.from, &p.to)) return nullptr;
    if (weight != Py_None && !unsealed<Weight>(weight, &p.w)) return nullptr;
  }
  for (int i = 0; i < kNorms; ++i) {
    auto& n = b.norms[i];
    PyObject* item = PyList_GetItem(norms, i);
    if (!item || !PyArg_ParseTuple(item, "O&f", vector, &n.weight, &n.epsilon)) return nullptr;
  }
  return sealed(b);
}

int cached(PyObject* tuple, void* out) {
  Cached& c = *static_cast<Cached*>(out);
  return PyArg_ParseTuple(tuple, "O&LLL", address, &c.base, &c.row_stride, &c.head_stride, &c.token_stride);
}

int tokens(PyObject* tuple, void* out) {
  Tokens& t = *static_cast<Tokens*>(out);
  int append;
  if (!PyArg_ParseTuple(tuple, "O&O&(O&O&O&LLLiiO&LL)(O&O&LipO&LO&)", address, &t.hidden, address, &t.out,  //
                        address, &t.workspace, address, &t.cos, address, &t.sin, &t.rotary_stride, &t.rows, &t.tokens,
                        &t.dtype, &t.threads, address, &t.mask, &t.mask_row_stride, &t.mask_token_stride,  //
                        cached, &t.keys, cached, &t.values, &t.length, &t.cache_dtype, &append, address, &t.segments,
                        &t.segment_count, address, &t.positions))
    return 0;
  return t.append = append, 1;
}

PyObject* py_run_block(PyObject*, PyObject* args) {
  const InstructionSet* isa;
  Block b;
  Tokens t;
  int first, stop;
  if (!PyArg_ParseTuple(args, "O&O&iiO&", instruction_set, &isa, unsealed<Block>, &b, &first, &stop, tokens, &t))
    return nullptr;
  return without_gil([&] { return run_block(*isa, b, t, first, stop); });
}

PyObject* py_layer(PyObject*, PyObject* args) {
  Layer l;
  return PyArg_ParseTuple(args, "O&O&O&", unsealed<Block>, &l.block, cached, &l.keys, cached, &l.values) ? sealed(l)
                                                                                                         : nullptr;
}

PyObject* py_run_stack(PyObject*, PyObject* args) {
  const InstructionSet* isa;
  PyObject* joined;  // descriptions of layers. The bytes of a bytes object are aligned for any pointer.
  Tokens t;
  if (!PyArg_ParseTuple(args, "O&SO&", instruction_set, &isa, &joined, tokens, &t)) return nullptr;
  const auto* layers = reinterpret_cast<const Layer*>(PyBytes_AsString(joined));
  const int64_t count = PyBytes_Size(joined) / sizeof(Layer);
  return without_gil([&] { return run_stack(*isa, layers, count, t); });
}

PyMethodDef methods[] = {
    {"instruction_sets", py_instruction_sets, METH_NOARGS, "Kernels this processor can run, fastest first."},
    {"weight", py_weight, METH_VARARGS, "Describe a packed weight, in memory or in a file."},
    {"stream", py_stream, METH_VARARGS, "Make a ring of buffers that reads ranges of files ahead."},
    {"streamed", py_streamed, METH_VARARGS, "Describe a weight whose codes come from a stream."},
    {"matmul", py_matmul, METH_VARARGS, "Multiply activations by a weight."},
    {"look_up", py_look_up, METH_VARARGS, "Dequantize rows of a weight in memory."},
    {"add_reversed", py_add_reversed, METH_VARARGS, "Add the product of gradients and a weight, with AVX2."},
    {"dequantize", py_dequantize, METH_VARARGS, "Dequantize all of a weight in memory, transposed."},
    {"block", py_block, METH_VARARGS, "Describe a decoder block."},
    {"run_block", py_run_block, METH_VARARGS, "Run some steps of a block."},
    {"layer", py_layer, METH_VARARGS, "Describe a block with its KV cache."},
    {"run_stack", py_run_stack, METH_VARARGS, "Run whole layers in turn."},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods};

}  // namespace

extern PyMethodDef quantizing_methods[];

}  // namespace snugfit

PyMODINIT_FUNC PyInit__native() {
  PyObject* module = PyModule_Create(&snugfit::module);
  if (module && PyModule_AddFunctions(module, snugfit::quantizing_methods) < 0) Py_CLEAR(module);
  return module;
}
