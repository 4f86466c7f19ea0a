// Graph capture on the simulated devices, and counts of what the host asks of them.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/alloc_cpu.h>

#include <functional>

#include "state.h"

namespace simulated {

// A graph's temporaries. They are reused within it, and stay reserved until its last graph and tensor have gone.
struct Pool {
    int device;
    std::multimap<int64_t, void*> unused;  // by size
    std::map<char*, int64_t> blocks;

    ~Pool() {
        for (auto [data, nbytes] : blocks) {
            state.accounts[device].reserved -= nbytes;
            c10::free_cpu(data);
        }
    }

    bool holds(const void* pointer) const {
        auto after = blocks.upper_bound((char*)pointer);
        return after != blocks.begin() && (char*)pointer < std::prev(after)->first + std::prev(after)->second;
    }
};

struct Graph {
    std::shared_ptr<Pool> pool;
    std::vector<std::function<void()>> kernels;
    std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> needed;  // outside its pool. It only has their addresses.
    std::vector<std::pair<at::Tensor, at::Tensor>> overwritten;  // and their values, to put back after the capture
};

struct Counts {
    int64_t launches = 0, graph_kernels = 0, waits = 0, to_device = 0, to_host = 0;
};

struct Graphs {
    std::map<int64_t, Graph> made;
    std::map<int64_t, std::weak_ptr<Pool>> pools;
    Counts counts;
};

inline Graphs& graphs = *new Graphs;
inline thread_local Graph* capturing = nullptr;
inline thread_local int depth = 0;  // of simulated kernels. What one does within is no concern of the host's.

struct Inside {
    Inside() { ++depth; }
    ~Inside() { --depth; }
};

inline Graph* recording() { return depth ? nullptr : capturing; }

inline void count_wait(const char* what) {
    TORCH_CHECK(!recording(), "operation not permitted when stream is capturing: ", what, " waits for the device");
    graphs.counts.waits += !depth;
}

// A tensor at the same address, which does not keep the memory from being reused or freed.
inline at::Tensor frozen(const at::Tensor& tensor) {
    if (tensor.is_cpu()) return tensor.clone();  // a scalar, whose value the kernel keeps
    TORCH_CHECK(tensor.device().index() == capturing->pool->device, "a graph holds the work of one device");
    const c10::Storage& storage = tensor.storage();
    if (tensor.numel() && !capturing->pool->holds(storage.data())) capturing->needed.emplace_back(storage.getWeakStorageImpl());
    c10::Storage borrowed({}, storage.nbytes(), c10::DataPtr(storage.mutable_data(), tensor.device()));
    auto alias = at::detail::make_tensor<c10::TensorImpl>(std::move(borrowed), tensor.key_set(), tensor.dtype());
    alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    return alias;
}

// A real capture computes nothing. This one must, to learn the shapes, and so it undoes its writes afterwards.
inline void will_write(const at::Tensor& tensor) {
    if (!tensor.numel() || capturing->pool->holds(tensor.storage().data())) return;
    Inside inside;
    capturing->overwritten.emplace_back(tensor, tensor.cpu());
}

template <typename Visit>
c10::IValue map_tensors(const c10::IValue& value, Visit visit) {
    if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(visit(value.toTensor())) : value;
    if (!value.isList()) return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, visit));
    return list;
}

}  // namespace simulated
