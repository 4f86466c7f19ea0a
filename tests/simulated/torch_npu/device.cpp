// Simulated accelerators for torch's PrivateUse1 slot. Their memory is the host's, and their kernels are the CPU's.

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <torch/library.h>

#include <bit>

#include "memory.h"

namespace simulated {
namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
using std::optional;

thread_local c10::StreamId current_streams[MOST_DEVICES] = {};  // 0 is the default stream

Device resolved(Device device) { return device.has_index() ? device : Device(KIND, current_device); }

// Memory

void free_pinned(void* data) {
    Lock lock(state.mutex);
    state.forget(Span(data, state.pinned[(char*)data]));
    state.pinned.erase((char*)data);
    c10::free_cpu(data);
}

struct PinnedMemory final : c10::Allocator {
    c10::DataPtr allocate(size_t wanted) override {
        Lock lock(state.mutex);
        size_t nbytes = std::bit_ceil(wanted);  // as torch's caching host allocator rounds
        void* data = c10::alloc_cpu(nbytes);
        state.pinned[(char*)data] = nbytes;
        int64_t total = 0;
        for (auto [start, size] : state.pinned) total += size;
        state.pinned_peak = std::max(state.pinned_peak, total);
        return {data, data, free_pinned, Device(at::kCPU)};
    }

    void copy_data(void* to, const void* from, size_t nbytes) const override { std::memcpy(to, from, nbytes); }
} pinned_memory;

void resize_storage(const c10::Storage& storage, size_t nbytes) {
    c10::DeviceGuard guard(storage.device());
    c10::DataPtr grown = device_memory.allocate(nbytes);
    if (size_t kept = std::min(nbytes, storage.nbytes())) std::memcpy(grown.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(grown));
    storage.set_nbytes(nbytes);
}

// Devices, streams and events

struct Event {
    c10::StreamId stream;
    int64_t time;
};

void run_copies(c10::StreamId stream, int64_t time) {
    Lock lock(state.mutex);
    if (stream) state.streams[stream].run_until(time);
}

struct Runtime final : c10::impl::DeviceGuardImplInterface {
    c10::DeviceType type() const override { return KIND; }
    DeviceIndex deviceCount() const noexcept override { return state.devices; }
    Device getDevice() const override { return {KIND, current_device}; }
    void uncheckedSetDevice(Device device) const noexcept override { current_device = resolved(device).index(); }

    void setDevice(Device device) const override {
        TORCH_CHECK(resolved(device).index() < state.devices, "Invalid device ID ", int{device.index()});
        uncheckedSetDevice(device);
    }

    Device exchangeDevice(Device device) const override {
        Device before = getDevice();
        setDevice(device);
        return before;
    }

    Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, resolved(device)); }
    Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }

    Stream getStream(Device device) const override {
        return Stream(Stream::UNSAFE, resolved(device), current_streams[resolved(device).index()]);
    }

    Stream getNewStream(Device device, int) const override {
        Lock lock(state.mutex);
        return Stream(Stream::UNSAFE, resolved(device), ++state.clock);
    }

    Stream exchangeStream(Stream stream) const override {
        Stream before = getStream(stream.device());
        current_streams[stream.device_index()] = stream.id();
        return before;
    }

    void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
        Lock lock(state.mutex);
        destroyEvent(*event, 0);
        *event = new Event{stream.id(), ++state.clock};
    }

    void block(void* raw, const Stream& waiter) const override {
        Lock lock(state.mutex);
        const Event& event = *static_cast<Event*>(raw);
        run_copies(event.stream, event.time);
        if (waiter.id() && !event.stream) {
            int64_t& until = state.streams[waiter.id()].computed_until;
            until = std::max(until, event.time);
        }
    }

    void synchronizeEvent(void* raw) const override {
        count_wait("an event");
        if (auto* event = static_cast<Event*>(raw)) run_copies(event->stream, event->time);
    }

    void synchronizeDevice(DeviceIndex) const override {
        count_wait("synchronize");
        Lock lock(state.mutex);
        for (auto& [id, stream] : state.streams) stream.run_until(state.clock);
    }

    void synchronizeStream(const Stream& stream) const override { count_wait("a stream"), run_copies(stream.id(), state.clock); }
    void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
    bool queryEvent(void* event) const override { return synchronizeEvent(event), true; }
    bool queryStream(const Stream& stream) const override { return synchronizeStream(stream), true; }
};

struct Hooks final : at::PrivateUse1HooksInterface {
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return state.devices > 0; }
    bool hasPrimaryContext(DeviceIndex) const override { return true; }
    c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
    at::Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
    void resizePrivateUse1Bytes(const c10::Storage& storage, size_t n) const override { resize_storage(storage, n); }

    bool isPinnedPtr(const void* pointer) const override {
        Lock lock(state.mutex);
        return state.is_pinned(pointer);
    }
};

// Operators

at::ScalarType allowed(optional<at::ScalarType> asked) {
    at::ScalarType type = c10::dtype_or_default(asked);
    TORCH_CHECK(type != at::kDouble, "Ascend has no float64, and would quietly give float32");
    return type;
}

const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

Tensor empty(at::IntArrayRef shape, optional<at::ScalarType> type, optional<at::Layout>, optional<Device> device,
             optional<bool>, optional<at::MemoryFormat> format) {
    c10::DeviceGuard guard(*device);
    return at::detail::empty_generic(shape, &device_memory, KEYS, allowed(type), format);
}

Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides, optional<at::ScalarType> type,
                     optional<at::Layout>, optional<Device> device, optional<bool>) {
    c10::DeviceGuard guard(*device);
    return at::detail::empty_strided_generic(shape, strides, &device_memory, KEYS, allowed(type));
}

const Tensor& resize(const Tensor& tensor, at::IntArrayRef shape, optional<at::MemoryFormat>) {
    if (tensor.sizes() != shape) {
        tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
        size_t needed = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
        if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
    }
    return tensor;
}

Span span_of(const Tensor& tensor) {
    return {tensor.data_ptr(), at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize())};
}

// The same bytes as a CPU tensor. Every operator reaches a device's bytes through here.
Tensor on_host(const Tensor& tensor) {
    if (tensor.is_cpu()) return tensor;
    Lock lock(state.mutex);
    state.note_use(span_of(tensor));
    Tensor alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(at::kCPU));
    alias._set_conj(tensor.is_conj());
    alias._set_neg(tensor.is_neg());
    return alias;
}

void note_copy(const Tensor& source, const Tensor& target, bool non_blocking) {
    if (source.is_cpu() || target.is_cpu()) {
        TORCH_CHECK(!recording(), "operation not permitted when stream is capturing: a copy to or from the host");
        (source.is_cpu() ? graphs.counts.to_device : graphs.counts.to_host) += target.nbytes();
        if (!non_blocking || !state.is_pinned((source.is_cpu() ? source : target).data_ptr())) count_wait("a copy");
    }
    if (Graph* graph = recording()) {
        will_write(target);
        graph->kernels.push_back([from = frozen(source), to = frozen(target)] { to.copy_(from); });
    }
    graphs.counts.launches += !recording();
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
    if (!target.numel()) return target;
    Lock lock(state.mutex);
    if (!depth) note_copy(source, target, non_blocking);
    if (source.is_cpu()) {
        c10::StreamId stream = current_streams[target.device().index()];
        bool plain = source.is_contiguous() && target.is_contiguous() && source.dtype() == target.dtype();
        if (stream && non_blocking && plain && source.numel() == target.numel() && state.is_pinned(source.data_ptr())) {
            state.uploaded_bytes += source.nbytes();
            state.queue_copy(stream, span_of(source), span_of(target));
            return target;
        }
    }
    bool peers = !source.is_cpu() && !target.is_cpu() && source.device() != target.device();
    peers && state.peer_copies_give_zeros ? on_host(target).zero_() : on_host(target).copy_(on_host(source));
    return target;
}

Tensor resize_and_copy(const Tensor& source, const Tensor& target) {
    return copy_from(source, target.resize_(source.sizes()), false);
}

void convolution(const c10::OperatorHandle&, torch::jit::Stack* stack) {
    static const auto usual = c10::Dispatcher::singleton().findSchemaOrThrow("aten::convolution", "");
    Device device = stack->front().toTensor().device();
    for (c10::IValue& argument : *stack) argument = map_tensors(argument, [](const Tensor& each) { return each.cpu(); });
    usual.callBoxed(stack);
    stack->front() = stack->front().toTensor().to(device);
}

void check_operands(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const std::string& name = op.schema().name();
    bool host_indices = name == "aten::index" || name == "aten::_index_put_impl_";
    std::vector<Tensor> operands;
    for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
        for (const c10::IValue& value : argument.isList() ? argument.toListRef() : c10::ArrayRef(argument)) {
            if (!value.isTensor() || !value.toTensor().defined()) continue;
            const Tensor& tensor = value.toTensor();
            bool exempt = tensor.is_cpu() && (tensor.dim() == 0 || (host_indices && argument.isList()));
            if (!exempt) operands.push_back(tensor);
        }
    }
    for (const Tensor& tensor : operands) {
        TORCH_CHECK(tensor.device() == operands[0].device(), "Expected all tensors to be on the same device, but found ",
                    operands[0].device(), " and ", tensor.device(), " in ", name);
    }
    if (name == "aten::gather" || name == "aten::index_select") {
        at::ScalarType type = operands[0].scalar_type();
        TORCH_CHECK(type != at::kByte && type != at::kChar, "Ascend does not list one-byte types for ", name);
    }
}

// Whether the size of its result, or whether it raises, depends on values that are on the device.
bool waits(const c10::OperatorHandle& op, const torch::jit::Stack& arguments) {
    const std::string& name = op.schema().name();
    for (const char* each : {"nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount",
                             "equal", "repeat_interleave", "histc"}) {
        if (name == std::string("aten::") + each) return true;
    }
    if (name != "aten::index" && name != "aten::_index_put_impl_") return false;
    return std::ranges::any_of(arguments[1].toListRef(), [](const c10::IValue& index) {
        return index.isTensor() && index.toTensor().defined() &&
               (index.toTensor().is_cpu() || index.toTensor().scalar_type() == at::kBool);
    });
}

void compute(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    Inside inside;
    if (op.schema().name() == "aten::convolution_overrideable") return convolution(op, stack);
    at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

void through_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    check_operands(op, stack);
    const c10::FunctionSchema& schema = op.schema();
    torch::jit::Stack arguments = torch::jit::last(*stack, schema.arguments().size()).vec();
    if (waits(op, arguments)) count_wait(schema.name().c_str());
    Graph* graph = recording();
    graphs.counts.launches += !depth && !graph;
    for (size_t index = 0; graph && index < arguments.size(); ++index) {
        const c10::AliasInfo* alias = schema.arguments()[index].alias_info();
        if (alias && alias->isWrite()) map_tensors(arguments[index], [](const Tensor& t) { return will_write(t), t; });
    }
    compute(op, stack);
    if (!graph) return;
    torch::jit::Stack results = torch::jit::last(*stack, schema.returns().size()).vec();
    for (auto* values : {&arguments, &results}) {
        for (c10::IValue& value : *values) value = map_tensors(value, frozen);
    }
    graph->kernels.push_back([op, arguments, results] {
        torch::jit::Stack found = arguments;
        compute(op, &found);
        for (size_t index = 0; index < results.size(); ++index) {
            if (results[index].isTensor()) results[index].toTensor().copy_(found[index].toTensor());
        }
    });
}

// Graphs

int64_t begin_capture(int64_t pool_id) {
    Lock lock(state.mutex);
    TORCH_CHECK(!capturing, "a capture is under way already");
    TORCH_CHECK(current_streams[current_device], "NPU graphs must be captured on a non-default stream");
    std::shared_ptr<Pool> pool = graphs.pools[pool_id].lock();
    if (!pool) graphs.pools[pool_id] = pool = std::make_shared<Pool>(current_device);
    capturing = &(graphs.made[++state.clock] = Graph{pool});
    return state.clock;
}

void end_capture() {
    Graph* graph = std::exchange(capturing, nullptr);
    Inside inside;
    c10::InferenceMode writable;
    for (; !graph->overwritten.empty(); graph->overwritten.pop_back()) {
        graph->overwritten.back().first.copy_(graph->overwritten.back().second);
    }
}

// Some of its kernels. Those that are written in Python come between such runs.
void replay(int64_t id, int64_t start, int64_t stop) {
    const Graph& graph = graphs.made.at(id);
    TORCH_CHECK(std::ranges::none_of(graph.needed, [](auto& storage) { return storage.expired(); }),
                "the graph uses memory that has been freed");
    Inside inside;
    c10::InferenceMode writable;
    for (int64_t index = start; index < stop; ++index) graph.kernels[index]();
    graphs.counts.graph_kernels += stop - start;
}

// Views only rearrange sizes and strides, which the CPU's kernels do for any device.
void as_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Runtime);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
    c10::SetAllocator(KIND, &device_memory);
    at::RegisterPrivateUse1HooksInterface(new Hooks);
    library.impl("empty.memory_format", empty);
    library.impl("empty_strided", empty_strided);
    library.impl("resize_", resize);
    library.impl("_copy_from", copy_from);
    library.impl("_copy_from_and_resize", resize_and_copy);
    library.impl("convolution_overrideable", torch::CppFunction::makeFromBoxedFunction<&through_cpu>());
    library.impl("_local_scalar_dense", [](const Tensor& tensor) { return count_wait("item"), on_host(tensor).item(); });
    library.impl("record_stream", [](Tensor&, Stream) {});
    for (const char* view : {"view", "as_strided", "unfold", "_reshape_alias", "view_as_complex", "view_as_real",
                             "set_.source_Tensor", "set_.source_Storage", "set_.source_Storage_storage_offset"}) {
        library.impl(view, torch::CppFunction::makeFromBoxedFunction<&as_on_cpu>());
    }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
    library.fallback(torch::CppFunction::makeFromBoxedFunction<&through_cpu>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

// For graphs.py.
TORCH_LIBRARY_FRAGMENT(simulated, library) {
    library.def("begin_capture", begin_capture);
    library.def("end_capture", end_capture);
    library.def("replay", replay);
    library.def("destroy", [](int64_t id) { Lock lock(state.mutex); graphs.made.erase(id); });
    library.def("recorded", []() { return recording() ? int64_t(recording()->kernels.size()) : -1; });
    library.def("frozen(Tensor(a) tensor) -> Tensor(a)", [](const Tensor& tensor) { return frozen(tensor); });
    library.def("will_write", [](const Tensor& tensor) { will_write(tensor); });
    library.def("nest", [](int64_t change) { depth += change; });
    library.def("count", [](bool in_graph) { (in_graph ? graphs.counts.graph_kernels : graphs.counts.launches) += !depth; });
}

// The tests' controls.
TORCH_LIBRARY(simulated, library) {
    library.def("set_devices", [](int64_t count) { state.devices = count; });
    library.def("set_capacity", [](int64_t device, int64_t nbytes) { state.accounts[device].capacity = nbytes; });
    library.def("break_peer_copies", [](bool broken) { state.peer_copies_give_zeros = broken; });
    library.def("take_uploaded_bytes", []() { return std::exchange(state.uploaded_bytes, 0); });
    library.def("set_allowed", [](int64_t device, int64_t nbytes) { state.accounts[device].allowed = nbytes; });
    library.def("take_counts", []() {
        Counts c = std::exchange(graphs.counts, {});
        return std::vector<int64_t>{c.launches, c.graph_kernels, c.waits, c.to_device, c.to_host};
    });
    library.def("take_pinned_peak", []() { return std::exchange(state.pinned_peak, 0); });
}

}  // namespace
}  // namespace simulated
