#include "shared_memory.h"

#include <algorithm>
#include <cstring>

namespace {

constexpr int PIECE = 16;  // the bytes of a tile that stay together under any swizzle

[[noreturn]] void race(const char* what) { throw Fault{LAUNCH_FAILED, std::string("race in shared memory: ") + what}; }

}  // namespace

SharedMemory::SharedMemory(uint32_t size, uint32_t cell_bytes)
    : contents(size), cells(size / cell_bytes), cell_shift(__builtin_ctz(cell_bytes)) {}

void SharedMemory::begin_block() {
    std::fill(contents.begin(), contents.end(), 0xFF);  // NaN as any float, and -1 as an index
    synchronize_block();
}

const uint8_t* SharedMemory::load(uint64_t address, int bytes, Party party) {
    for (Cell& cell : cells_at(address, bytes)) {
        check_read(cell, party);
        cell.read = joined(cell.read, party);
    }
    return &contents[address];
}

void SharedMemory::store(uint64_t address, const void* data, int bytes, Party party) {
    const Cells stored = cells_at(address, bytes);
    // Triton has several threads store the same value. No order of such stores changes what anyone reads.
    const bool is_unchanged = !std::memcmp(&contents[address], data, bytes);
    for (Cell& cell : stored) {
        if (!is_unchanged || cell.copies) check_write(cell, party);
        const bool is_repeated = cell.write.party.warp == party.warp && !precedes(cell.write, party);
        cell.write = {now, {party.warp, is_repeated ? Party::WHOLE_WARP : party.lane}};
    }
    std::memcpy(&contents[address], data, bytes);
}

uint8_t* SharedMemory::atomic(uint64_t address, int bytes, Party party) {
    for (Cell& cell : cells_at(address, bytes)) {
        Cell without_atomics = cell;
        if (cell.write.is_atomic) without_atomics.write = {};
        check_write(without_atomics, party);
        cell.write = joined(cell.write, party);
        cell.write.is_atomic = true;
    }
    return &contents[address];
}

void SharedMemory::begin_copy(uint64_t address, int bytes, Party party) {
    for (Cell& cell : cells_at(address, bytes)) {
        check_write(cell, party);
        cell.copies++;
    }
}

void SharedMemory::end_copy(uint64_t address, const void* data, int bytes, Party party) {
    for (Cell& cell : cells_at(address, bytes)) {
        cell.copies--;
        cell.write = {now, party};
    }
    std::memcpy(&contents[address], data, bytes);
}

const uint8_t* SharedMemory::begin_wgmma_read(uint64_t address, Party party) {
    for (Cell& cell : cells_at(address, PIECE)) {
        check_read(cell, party);
        cell.wgmmas++;
    }
    return &contents[address];
}

void SharedMemory::end_wgmma_read(uint64_t address, Party party) {
    for (Cell& cell : cells_at(address, PIECE)) {
        cell.wgmmas--;
        cell.read = joined(cell.read, party);
    }
}

inline SharedMemory::Cells SharedMemory::cells_at(uint64_t address, int bytes) {
    if (address >= contents.size() || address + bytes > contents.size()) {
        throw Fault{ILLEGAL_ADDRESS, "an access out of bounds of shared memory"};
    }
    if (address & (bytes - 1)) throw Fault{MISALIGNED_ADDRESS, "a misaligned access to shared memory"};
    return {cells.data() + (address >> cell_shift), cells.data() + ((address + bytes) >> cell_shift)};
}

inline bool SharedMemory::precedes(Access earlier, Party party) const {
    if (earlier.time < block_synchronized) return true;
    if (earlier.party.warp != party.warp) return false;
    const bool is_collective = earlier.party.lane == Party::WHOLE_WARP || party.lane == Party::WHOLE_WARP;
    return earlier.party.lane == party.lane || is_collective || earlier.time < warp_synchronized[party.warp];
}

// One access that stands for both: whatever follows it, follows each of them.
inline SharedMemory::Access SharedMemory::joined(Access earlier, Party party) const {
    if (precedes(earlier, party)) return {now, party};
    return {now, {earlier.party.warp == party.warp ? party.warp : Party::SEVERAL, Party::SEVERAL}};
}

inline void SharedMemory::check_read(const Cell& cell, Party party) const {
    if (cell.copies) race("a read of what cp.async is still writing, with no wait");
    if (!precedes(cell.write, party)) race("a read after another thread's write, with no barrier");
}

inline void SharedMemory::check_write(const Cell& cell, Party party) const {
    if (cell.copies) race("a write to what cp.async is still writing, with no wait");
    if (cell.wgmmas) race("a write to what wgmma is still reading, with no wait");
    if (!precedes(cell.read, party)) race("a write after another thread's read, with no barrier");
    if (!precedes(cell.write, party)) race("a write after another thread's write, with no barrier");
}
