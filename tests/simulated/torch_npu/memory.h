// The simulated devices' allocator.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include "capture.h"

namespace simulated {

constexpr auto KIND = c10::DeviceType::PrivateUse1;
constexpr int64_t BLOCK_BYTES = 512;

inline thread_local c10::DeviceIndex current_device = 0;

struct Block {
    void* data;
    int64_t nbytes;
    c10::DeviceIndex device;
    std::shared_ptr<Pool> pool;
};

inline void free_block(void* context) {
    Lock lock(state.mutex);
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    state.accounts[block->device].used -= block->nbytes;
    state.forget(Span(block->data, block->nbytes));
    if (block->pool) {
        block->pool->unused.emplace(block->nbytes, block->data);
    } else {
        state.accounts[block->device].reserved -= block->nbytes;
        c10::free_cpu(block->data);
    }
}

struct DeviceMemory final : c10::DeviceAllocator {
    c10::DataPtr allocate(size_t wanted) override {
        Lock lock(state.mutex);
        Account& account = state.accounts[current_device];
        int64_t nbytes = (wanted + BLOCK_BYTES - 1) / BLOCK_BYTES * BLOCK_BYTES;
        std::shared_ptr<Pool> pool = capturing && nbytes && capturing->pool->device == current_device ? capturing->pool : nullptr;
        void* data = pool ? reuse(*pool, nbytes) : nullptr;
        if (!data) {
            // A plain RuntimeError, as from torch_npu before CANN 9.
            TORCH_CHECK(account.reserved + nbytes <= std::min(account.capacity, account.allowed),
                        "NPU out of memory. Tried to allocate ", nbytes, " bytes on NPU ", int{current_device});
            account.reserved_peak = std::max(account.reserved_peak, account.reserved += nbytes);
            data = c10::alloc_cpu(nbytes);
            if (pool) pool->blocks[(char*)data] = nbytes;
        }
        account.peak = std::max(account.peak, account.used += nbytes);
        // NaN in every floating type. A capture computes on memory that nothing has written, so there it is a valid index.
        if (data) std::memset(data, capturing ? 0 : 0xFF, nbytes);
        return {data, new Block{data, nbytes, current_device, pool}, free_block, c10::Device(KIND, current_device)};
    }

    // The smallest free block that will do, whose size `nbytes` becomes.
    static void* reuse(Pool& pool, int64_t& nbytes) {
        auto found = pool.unused.lower_bound(nbytes);
        if (found == pool.unused.end() || found->first > 2 * nbytes) return nullptr;
        nbytes = found->first;
        return pool.unused.extract(found).mapped();
    }

    c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
        c10::CachingDeviceAllocator::DeviceStats stats;
        const Account& account = state.accounts[device];
        stats.allocated_bytes[0].current = account.used;
        stats.allocated_bytes[0].peak = account.peak;
        stats.reserved_bytes[0].current = account.reserved;
        stats.reserved_bytes[0].peak = account.reserved_peak;
        return stats;
    }

    std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
        const Account& account = state.accounts[device];
        return {std::max<int64_t>(account.capacity - account.reserved, 0), account.capacity};
    }

    void resetPeakStats(c10::DeviceIndex device) override {
        Account& account = state.accounts[device];
        account.peak = account.used;
        account.reserved_peak = account.reserved;
    }

    void copy_data(void* to, const void* from, size_t nbytes) const override { std::memcpy(to, from, nbytes); }
    bool initialized() override { return true; }
    void emptyCache(c10::MempoolId_t) override {}
    void recordStream(const c10::DataPtr&, c10::Stream) override {}
    void resetAccumulatedStats(c10::DeviceIndex) override {}
};

inline DeviceMemory device_memory;

}  // namespace simulated
