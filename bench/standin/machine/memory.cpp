// Loads, stores, atomics and `cp.async`. An address of global memory is a real address in this process.
#include "machine.h"

namespace {

enum Space { GENERIC, GLOBAL, SHARED, LOCAL, PARAM };

// A generic address has the space in its top byte, unless that is global memory.
constexpr int WINDOW_SHIFT = 56;
constexpr u64 window(Space space) { return space == GLOBAL ? 0 : u64(space) << WINDOW_SHIFT; }

// A card's allocator rounds sizes up, and `load_quad_around` counts on that. Only a load may reach so far.
constexpr u64 READABLE_PAST_END = 15;

// The memory of one space, as the lanes of one instruction reach it.
class Accessor {
public:
    Accessor(Warp& warp, Space space, const Operand& operand)
        : block(*warp.block), warp(warp.index), early(warp.early), space(space), addresses(warp.addresses(operand)) {}

    [[gnu::always_inline]] const u8* load(int lane, int bytes) {
        const auto [where, address] = resolve(lane);
        if (where == SHARED) return block.shared.load(address, bytes, party(lane));
        return unshared(where, address, bytes, lane, READABLE_PAST_END);
    }

    void store(int lane, const void* data, int bytes) {
        const auto [where, address] = resolve(lane);
        if (where == SHARED) return block.shared.store(address, data, bytes, party(lane));
        std::memcpy(unshared(where, address, bytes, lane, 0), data, bytes);
    }

    u8* atomic(int lane, int bytes) {
        const auto [where, address] = resolve(lane);
        return where == SHARED ? block.shared.atomic(address, bytes, party(lane))
                               : unshared(where, address, bytes, lane, 0);
    }

private:
    Party party(int lane) const { return {s8(warp), s8(lane)}; }

    std::pair<Space, u64> resolve(int lane) const {
        const u64 address = addresses[lane];
        if (space != GENERIC) return {space, address};
        for (Space other : {SHARED, LOCAL, PARAM}) {
            if (address >> WINDOW_SHIFT == other) return {other, address - window(other)};
        }
        return {GLOBAL, address};
    }

    // Most lanes use the allocation that the one before them did.
    [[gnu::always_inline]] u8* unshared(Space where, u64 address, int bytes, int lane, u64 rounding) {
        const bool is_inside = where == GLOBAL && address >= allocation.start && address < allocation.stop &&
                               address + bytes <= allocation.stop;
        if (is_inside && !(address & (bytes - 1)) && !early) return reinterpret_cast<u8*>(address);
        return look_up(where, address, bytes, lane, rounding);
    }

    u8* look_up(Space where, u64 address, int bytes, int lane, u64 rounding) {
        if (address & (bytes - 1)) throw Fault{MISALIGNED_ADDRESS, "a misaligned access"};
        if (where == GLOBAL) {
            if (early >> lane & 1) throw Fault{LAUNCH_FAILED, "a global access before the wait for the earlier kernel"};
            if (address < allocation.start || address >= allocation.stop) allocation = allocation_before(address);
            const u64 stop = (allocation.stop + rounding) & ~rounding;
            if (address < stop && address + bytes <= stop) return reinterpret_cast<u8*>(address);
            throw Fault{ILLEGAL_ADDRESS, "an access out of bounds of every allocation"};
        }
        const u64 size = where == LOCAL ? block.local_bytes : block.parameters.size();
        if (address >= size || address + bytes > size) {
            throw Fault{ILLEGAL_ADDRESS, "an access out of bounds of local memory or of the parameters"};
        }
        return where == LOCAL ? &block.local[(warp * LANES + lane) * size + address] : &block.parameters[address];
    }

    Extent allocation_before(u64 address) const {
        const auto is_before = [](u64 address, Extent extent) { return address < extent.start; };
        const auto after = std::upper_bound(block.allocations.begin(), block.allocations.end(), address, is_before);
        return after == block.allocations.begin() ? Extent{} : after[-1];
    }

    Block& block;
    const int warp;
    const Mask early;
    const Space space;
    const Lanes<u64> addresses;
    Extent allocation = {};  // that the last lane used
};

template <class Value, int COUNT> Handler load(Space space) {
    return [space](Warp& warp, const Instruction& instruction, Mask mask) {
        Accessor memory(warp, space, instruction.operands[1]);
        Lanes<Value> values[COUNT] = {};
        for_each_lane(mask, [&](int lane) {
            const u8* data = memory.load(lane, COUNT * sizeof(Value));
            for (int at = 0; at < COUNT; at++) std::memcpy(&values[at][lane], data + at * sizeof(Value), sizeof(Value));
        });
        for (int at = 0; at < COUNT; at++) warp.write(instruction.operands[0][at], values[at], mask);
    };
}

template <class Value, int COUNT> Handler store(Space space) {
    return [space](Warp& warp, const Instruction& instruction, Mask mask) {
        Accessor memory(warp, space, instruction.operands[0]);
        for_each_lane(mask, [&](int lane) {
            Value values[COUNT];
            for (int at = 0; at < COUNT; at++) values[at] = warp.read<Value>(instruction.operands[1][at], lane);
            memory.store(lane, values, sizeof values);
        });
    };
}

template <class Value, int COUNT> void define_vector(const std::string& name, Space space) {
    if constexpr (COUNT * sizeof(Value) <= 16) {
        const std::string vector = COUNT > 1 ? ".v" + std::to_string(COUNT) : "";
        for (const char* kind : {".b", ".u", ".s", ".f"}) {
            if (std::is_signed_v<Value> != (kind[1] == 's')) continue;
            const std::string rest = name + vector + kind + std::to_string(8 * sizeof(Value));
            define("ld" + rest, 2, load<Value, COUNT>(space));
            if (space != PARAM) define("st" + rest, 2, store<std::make_unsigned_t<Value>, COUNT>(space));
        }
    }
}

template <class... Values> void define_loads_and_stores(const std::string& name, Space space) {
    ((define_vector<Values, 1>(name, space), define_vector<Values, 2>(name, space),
      define_vector<Values, 4>(name, space)),
     ...);
}

// `atom` gives the old value, and `red` does not. Lanes take turns from either end, since a card promises no order.
template <class Value> void define_atomic(const std::string& rest, Space space, Value (*combine)(Value, Value)) {
    const Handler handler = [space, combine](Warp& warp, const Instruction& instruction, Mask mask) {
        const int address = instruction.has_result, reversal = warp.index % 2 ? 0 : LANES - 1;
        Accessor memory(warp, space, instruction.operands[address]);
        Lanes<Value> old = {};
        for (int turn = 0; turn < LANES; turn++) {
            if (const int lane = turn ^ reversal; mask >> lane & 1) {
                Value& cell = *reinterpret_cast<Value*>(memory.atomic(lane, sizeof(Value)));
                cell = combine(old[lane] = cell, warp.read<Value>(instruction[address + 1], lane));
            }
        }
        if (instruction.has_result) warp.write(instruction[0], old, mask);
    };
    define("atom" + rest, 3, handler);
    define("red" + rest, 2, handler);
}

template <class Int> void define_integer_atomics(const std::string& name, Space space) {
    define_atomic<Int>(name + ".add" + suffix<Int>(), space, [](Int a, Int b) { return a + b; });
    define_atomic<Int>(name + ".min" + suffix<Int>(), space, [](Int a, Int b) { return std::min(a, b); });
    define_atomic<Int>(name + ".max" + suffix<Int>(), space, [](Int a, Int b) { return std::max(a, b); });
    define_atomic<Int>(name + ".and" + bits_suffix<Int>(), space, [](Int a, Int b) { return a & b; });
    define_atomic<Int>(name + ".or" + bits_suffix<Int>(), space, [](Int a, Int b) { return a | b; });
    define_atomic<Int>(name + ".exch" + bits_suffix<Int>(), space, [](Int, Int b) { return b; });
}

// The operands are the target, the source, the size, and perhaps how much of that to read. The rest is zeros.
void copy_async(Warp& warp, const Instruction& instruction, Mask mask) {
    const bool has_source_size = instruction.operands.size() > 3;
    if (has_source_size && instruction[3].bits == 1) throw Fault{UNSUPPORTED, "ignore-src is not supported"};
    const Lanes<u64> targets = warp.addresses(instruction.operands[0]),
                     sources = warp.addresses(instruction.operands[1]);
    Accessor source(warp, GLOBAL, instruction.operands[1]);
    AsyncCopy& copy = warp.copies.emplace_back();
    copy.lanes = mask, copy.bytes = warp.read<u32>(instruction[2], 0), copy.group = warp.committed_copies;
    for_each_lane(mask, [&](int lane) {
        const u32 size = has_source_size ? warp.read<u32>(instruction[3], lane) : copy.bytes;
        if (size > u32(copy.bytes)) throw Fault{LAUNCH_FAILED, "a source that is larger than the copy"};
        if (size && sources[lane] % copy.bytes) throw Fault{MISALIGNED_ADDRESS, "a misaligned source"};
        // It lies within 16 aligned bytes, and a load may reach the end of those if it may reach their start.
        if (size) std::memcpy(copy.data[lane].data(), source.load(lane, 1), size);
        warp.block->shared.begin_copy(targets[lane], copy.bytes, {s8(warp.index), s8(lane)});
        copy.target[lane] = targets[lane];
    });
}

void define_async_copies() {
    for (const char* spelling : {"cp.async.ca.shared.global", "cp.async.cg.shared.global"}) {
        define(spelling, 3, copy_async);
        define(spelling, 4, copy_async);
    }
    define("cp.async.commit_group", 0, [](Warp& warp, const Instruction&, Mask mask) {
        for_each_lane(mask, [&](int lane) { warp.committed_copies[lane]++; });
    });
    define("cp.async.wait_group", 1, [](Warp& warp, const Instruction& instruction, Mask mask) {
        land_copies(warp, mask, warp.read<u32>(instruction[0], 0));
    });
    define("cp.async.wait_all", 0, [](Warp& warp, const Instruction&, Mask mask) { land_copies(warp, mask, -1); });
}

}  // namespace

void land_copies(Warp& warp, Mask lanes, s64 groups_left) {
    for (AsyncCopy& copy : warp.copies) {
        for_each_lane(copy.lanes & lanes, [&](int lane) {
            if (copy.group[lane] + groups_left >= warp.committed_copies[lane]) return;
            warp.block->shared.end_copy(
                copy.target[lane], copy.data[lane].data(), copy.bytes, {s8(warp.index), s8(lane)});
            copy.lanes &= ~(1u << lane);
        });
    }
    while (!warp.copies.empty() && !warp.copies.front().lanes) warp.copies.pop_front();
}

void define_memory_accesses() {
    const std::pair<std::string, Space> spaces[] = {{"", GENERIC},       {".global", GLOBAL}, {".const", GLOBAL},
                                                    {".shared", SHARED}, {".local", LOCAL},   {".param", PARAM}};
    for (const auto& [name, space] : spaces) {
        define_loads_and_stores<u8, u16, u32, u64, s8, s16, s32, s64>(name, space);
        define_integer_atomics<s32>(name, space), define_integer_atomics<u32>(name, space);
        define_integer_atomics<u64>(name, space);
        define_atomic<f32>(name + ".add.f32", space, [](f32 a, f32 b) { return a + b; });
        define("cvta" + name + ".u64", [base = window(space)](u64 address) { return address + base; });
        define("cvta.to" + name + ".u64", [base = window(space)](u64 address) { return address - base; });
    }
    define_async_copies();
    // Memory is never reordered here, and has no caches.
    const Handler nothing = [](Warp&, const Instruction&, Mask) {};
    for (const char* spelling : {"membar.cta", "membar.gl", "membar.sys"}) define(spelling, 0, nothing);
    for (const char* spelling : {"fence", "fence.sc"}) define(spelling, 0, nothing);
    for (const char* spelling : {"fence.proxy.async", "fence.proxy.async.shared"}) define(spelling, 0, nothing);
    for (const char* spelling : {"prefetch.global.L1", "prefetch.global.L2"}) define(spelling, 1, nothing);
}
