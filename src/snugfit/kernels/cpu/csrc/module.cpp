// The Python entry points. Pointers arrive as integers, checked in Python, so nothing links to torch.
#include <Python.h>

#include <cerrno>
#include <new>

#include "causal_attention.h"
#include "expert_cache.h"
#include "program.h"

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
  return PyArg_ParseTuple(tuple, "O&L", address, &static_cast<Vector*>(out)->values, &static_cast<Vector*>(out)->dtype);
}

int heads(PyObject* tuple, void* out) {
  Heads& h = *static_cast<Heads*>(out);
  return PyArg_ParseTuple(tuple, "O&LLL", address, &h.values, &h.strides[0], &h.strides[1], &h.strides[2]);
}

int instruction_set(PyObject* text, void* out) {
  const char* name = PyUnicode_AsUTF8AndSize(text, nullptr);
  return name && (*static_cast<const InstructionSet**>(out) = find(name));
}

// Weights are described once, and Python keeps the description as opaque bytes.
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

// Tables are few, and last as long as the process.
PyObject* py_table(PyObject*, PyObject* args) {
  const float* levels;
  int count;
  if (!PyArg_ParseTuple(args, "O&i", address, &levels, &count)) return nullptr;
  auto* table = new (std::nothrow) LevelTable(levels, count);
  return table ? PyLong_FromVoidPtr(table) : PyErr_NoMemory();
}

PyObject* py_weight(PyObject*, PyObject* args) {
  Weight w{};
  int64_t group_cols, block_cols;
  int rotated, permuted;
  if (!PyArg_ParseTuple(args, "(O&O&O&O&O&)(O&LLLLiiipp)i", address, &w.codes, address, &w.scales, address, &w.zeros,
                        address, &w.block_scales, address, &w.channel_scales, address, &w.table, &w.rows, &w.cols,
                        &group_cols, &block_cols, &w.bits, &w.scale_type, &w.zero_type, &rotated, &permuted, &w.file))
    return nullptr;
  w.rotated = rotated, w.permuted = permuted, w.divide(group_cols, block_cols);
  return sealed(w);
}

PyObject* py_dense(PyObject*, PyObject* args) {
  Weight w{};
  return PyArg_ParseTuple(args, "O&LLL", address, &w.codes, &w.rows, &w.cols, &w.dtype) ? sealed(w) : nullptr;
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
  Product p{};
  int threads;
  if (!PyArg_ParseTuple(args, "O&O&O&O&O&LLi", instruction_set, &isa, unsealed<Weight>, &p.w, vector, &p.bias, address,
                        &p.x.base, address, &p.y.base, &p.tokens, &p.x.dtype, &threads))
    return nullptr;
  p.x.stride = p.w.cols, p.y.stride = p.w.rows, p.y.dtype = p.x.dtype;
  return without_gil([&] { return Team::run(threads, [&](Team& team) { return matmul(team, *isa, &p, 1); }); });
}

PyObject* py_look_up(PyObject*, PyObject* args) {
  Weight w;
  int64_t *ids, count;
  float* out;
  if (!PyArg_ParseTuple(args, "O&O&LO&", unsealed<Weight>, &w, address, &ids, &count, address, &out)) return nullptr;
  for (int64_t i = 0; i < count; ++i)
    if (ids[i] < 0 || ids[i] >= w.rows) return PyErr_Format(PyExc_IndexError, "there is no row %ld", long(ids[i]));
  return without_gil([&] {
    for (int64_t i = 0; i < count; ++i) look_up(w, ids[i], out + i * w.cols);
    return 0;
  });
}

PyObject* py_add_reversed(PyObject*, PyObject* args) {
  Weight w;
  Reversed call;
  float* y;
  if (!PyArg_ParseTuple(args, "O&O&LO&LLip", unsealed<Weight>, &w, address, &call.x, &call.x_stride, address, &y,
                        &call.tokens, &call.dtype, &call.threads, &call.wide))
    return nullptr;
  call.y_stride = w.cols;
  return without_gil([&] { return add_reversed(w, call, y); });
}

PyObject* py_causal_attention(PyObject*, PyObject* args) {
  CausalAttention c{};
  if (!PyArg_ParseTuple(args, "(LLLLifL)(ip)(O&O&)O&O&O&O&|O&O&O&O&", &c.batch, &c.heads, &c.key_heads, &c.tokens,
                        &c.size, &c.scale, &c.dtype, &c.threads, &c.wide, address, &c.log_sums, address, &c.sums, heads,
                        &c.query, heads, &c.key, heads, &c.value, heads, &c.out, heads, &c.for_out, heads, &c.for_query,
                        heads, &c.for_key, heads, &c.for_value))
    return nullptr;
  return without_gil([&] { return causal_attention(c); });
}

PyObject* py_dequantize(PyObject*, PyObject* args) {
  Weight w;
  float* out;
  int64_t stride;
  int threads;
  if (!PyArg_ParseTuple(args, "O&O&Li", unsealed<Weight>, &w, address, &out, &stride, &threads)) return nullptr;
  return without_gil([&] { return dequantize(w, out, stride, threads), 0; });
}

PyObject* py_expert_cache(PyObject*, PyObject* args) try {
  PyObject* layers;
  int64_t staging;
  if (!PyArg_ParseTuple(args, "O!L", &PyList_Type, &layers, &staging)) return nullptr;
  std::vector<ExpertCache::Size> sizes(PyList_Size(layers));
  for (auto& s : sizes)
    if (!PyArg_ParseTuple(PyList_GetItem(layers, &s - sizes.data()), "LLL", &s.experts, &s.slots, &s.slot_bytes))
      return nullptr;
  const auto destroy = [](PyObject* held) { delete static_cast<ExpertCache*>(PyCapsule_GetPointer(held, "cache")); };
  auto* cache = new ExpertCache(sizes, staging);
  return Py_BuildValue("NN", PyCapsule_New(cache, "cache", destroy), PyLong_FromVoidPtr(cache));
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
}

PyObject* py_expert_counts(PyObject*, PyObject* capsule) {
  auto* cache = static_cast<ExpertCache*>(PyCapsule_GetPointer(capsule, "cache"));
  if (!cache) return nullptr;
  const auto [hits, misses, read_bytes] = cache->counts();
  return Py_BuildValue("LLL", hits, misses, read_bytes);
}

PyObject* py_run(PyObject*, PyObject* args) {
  const InstructionSet* isa;
  PyObject* program;  // The bytes of a bytes object are aligned for any pointer.
  Batch batch;
  int threads;
  if (!PyArg_ParseTuple(args, "O&SO&i", instruction_set, &isa, &program, unsealed<Batch>, &batch, &threads))
    return nullptr;
  const char* bytes = PyBytes_AsString(program);
  const auto* first = reinterpret_cast<const Operation*>(bytes);
  const auto* stop = reinterpret_cast<const Operation*>(bytes + PyBytes_Size(program));
  for (const Operation* op = first; op < stop; op = op->next())
    if (!well_formed(*op)) return PyErr_Format(PyExc_TypeError, "operation %ld has the wrong fields", long(op->kind));
  return without_gil(
      [&] { return Team::run(threads, [&](Team& team) { return run_program(team, *isa, batch, first, stop); }); });
}

PyMethodDef methods[] = {
    {"instruction_sets", py_instruction_sets, METH_NOARGS, "Kernels this processor can run, fastest first."},
    {"table", py_table, METH_VARARGS, "The address of a new table of levels."},
    {"weight", py_weight, METH_VARARGS, "Describe a packed weight, in memory or in a file."},
    {"dense", py_dense, METH_VARARGS, "Describe a dense weight in memory."},
    {"stream", py_stream, METH_VARARGS, "Make a ring of buffers that reads ranges of files ahead."},
    {"streamed", py_streamed, METH_VARARGS, "Describe a weight whose codes come from a stream."},
    {"matmul", py_matmul, METH_VARARGS, "Multiply activations by a weight."},
    {"look_up", py_look_up, METH_VARARGS, "Dequantize rows of a weight in memory."},
    {"add_reversed", py_add_reversed, METH_VARARGS, "Add the product of gradients and a weight."},
    {"causal_attention", py_causal_attention, METH_VARARGS, "Either pass of causal attention."},
    {"dequantize", py_dequantize, METH_VARARGS, "Dequantize all of a weight in memory, transposed."},
    {"expert_cache", py_expert_cache, METH_VARARGS, "Make a cache for experts on disk. Returns it and its address."},
    {"expert_counts", py_expert_counts, METH_O, "A cache's hits, misses and bytes read."},
    {"run", py_run, METH_VARARGS, "Run a program on a batch."},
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
