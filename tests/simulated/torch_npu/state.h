// The books of the simulated devices: memory, copies that have not happened yet, and who last used their targets.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

namespace simulated {

constexpr int MOST_DEVICES = 16;

struct Span {
    char* begin;
    char* end;

    Span(const void* start, size_t nbytes) : begin((char*)start), end(begin + nbytes) {}
    bool overlaps(const Span& other) const { return begin < other.end && other.begin < end; }
};

struct Account {
    int64_t capacity = int64_t{1} << 32, allowed = INT64_MAX;  // `allowed` is the process's own cap
    int64_t used = 0, peak = 0, reserved = 0, reserved_peak = 0;
};

struct Copy {
    int64_t time;
    Span source, target;
};

// The default stream runs each operation at once. Any other holds its copies back for as long as the rules allow.
struct SideStream {
    std::deque<Copy> waiting;
    int64_t computed_until = 0;  // it has waited for the default stream's work up to this time

    void run_until(int64_t time) {
        for (; !waiting.empty() && waiting.front().time <= time; waiting.pop_front()) {
            const Copy& copy = waiting.front();
            std::memcpy(copy.target.begin, copy.source.begin, copy.source.end - copy.source.begin);
        }
    }
};

struct Target {
    Span span;
    int64_t last_use;
};

struct State {
    std::recursive_mutex mutex;
    int devices = 0;
    bool peer_copies_give_zeros = false;
    int64_t clock = 0, uploaded_bytes = 0, pinned_peak = 0;
    Account accounts[MOST_DEVICES];
    std::map<int64_t, SideStream> streams;
    std::map<char*, size_t> pinned;
    std::vector<Target> targets;

    void note_use(const Span& span) {
        for (Target& target : targets) {
            if (target.span.overlaps(span)) target.last_use = ++clock;
        }
    }

    void queue_copy(int64_t stream, const Span& source, const Span& target) {
        SideStream& side = streams[stream];
        bool known = false;
        for (const Target& old : targets) {
            TORCH_CHECK(!old.span.overlaps(target) || old.last_use <= side.computed_until,
                        "race: a copy may overwrite bytes that the default stream is still using");
            known |= old.span.begin == target.begin && old.span.end == target.end;
        }
        if (!known) targets.push_back({target, 0});
        side.waiting.push_back({++clock, source, target});
    }

    // For memory that is being freed.
    void forget(const Span& span) {
        std::erase_if(targets, [&](const Target& target) { return target.span.overlaps(span); });
        for (auto& [id, side] : streams) {
            std::erase_if(side.waiting, [&](const Copy& c) { return c.source.overlaps(span) || c.target.overlaps(span); });
        }
    }

    bool is_pinned(const void* pointer) const {
        auto after = pinned.upper_bound((char*)pointer);
        return after != pinned.begin() && (char*)pointer < std::prev(after)->first + std::prev(after)->second;
    }
};

// Never destroyed: tensors are still freed while the process exits.
inline State& state = *new State;
using Lock = std::lock_guard<std::recursive_mutex>;

}  // namespace simulated
