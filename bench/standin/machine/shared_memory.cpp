#include "shared_memory.h"

#include <algorithm>
#include <cstring>

namespace {

constexpr int PIECE = 16;  // the bytes of a tile that stay together under any swizzle

[[noreturn]] void race(const char* what) { throw Fault{LAUNCH_FAILED, std::string("race in shared memory: ") + what}; }

}  // namespace

SharedMemory::SharedMemory(uint32_t size)
    : contents(size), cell_bytes((size + PIECE - 1) / PIECE), cells(new Cell[PIECE * cell_bytes.size()]) {}

void SharedMemory::begin_block() {
    std::fill(contents.begin(), contents.end(), 0xFF);  // NaN as any float, and -1 as an index
    std::fill(cell_bytes.begin(), cell_bytes.end(), PIECE);
    std::fill_n(cells.get(), cell_bytes.size(), Cell{});
    synchronize_block();
}

void SharedMemory::split(uint64_t piece, int bytes) {
    for (int offset = 0; offset < PIECE; offset += bytes) {
        cell_at(piece, offset) = cell_at(piece, offset & -cell_bytes[piece]);
    }
    cell_bytes[piece] = bytes;
}

// Change each cell of an access, which is aligned and so lies within one piece.
template <class Change> inline void SharedMemory::update(uint64_t address, int bytes, Change change) {
    if (address >= contents.size() || address + bytes > contents.size()) {
        throw Fault{ILLEGAL_ADDRESS, "an access out of bounds of shared memory"};
    }
    if (address & (bytes - 1)) throw Fault{MISALIGNED_ADDRESS, "a misaligned access to shared memory"};
    const uint64_t piece = address / PIECE;
    if (bytes < cell_bytes[piece]) split(piece, bytes);
    const int start = address % PIECE, step = cell_bytes[piece];
    for (int offset = start; offset < start + bytes; offset += step) change(cell_at(piece, offset));
}

const uint8_t* SharedMemory::load(uint64_t address, int bytes, Party party) {
    update(address, bytes, [&](Cell& cell) {
        check_read(cell, party);
        cell.read = joined(cell.read, party);
    });
    return &contents[address];
}

void SharedMemory::store(uint64_t address, const void* data, int bytes, Party party) {
    update(address, bytes, [&](Cell& cell) {
        // Triton has several threads store the same value. No order of such stores changes what anyone reads.
        if (const char* what = write_race(cell, party)) {
            if (cell.is_copying || std::memcmp(&contents[address], data, bytes)) race(what);
        }
        const bool is_repeated = cell.write.party.warp == party.warp && !precedes(cell.write, party);
        cell.write = {now, {party.warp, is_repeated ? Party::WHOLE_WARP : party.lane}};
        cell.is_atomic = false;
    });
    std::memcpy(&contents[address], data, bytes);
}

uint8_t* SharedMemory::atomic(uint64_t address, int bytes, Party party) {
    update(address, bytes, [&](Cell& cell) {
        Cell without_atomics = cell;
        if (cell.is_atomic) without_atomics.write = {};
        if (const char* what = write_race(without_atomics, party)) race(what);
        cell.write = joined(cell.write, party);
        cell.is_atomic = true;
    });
    return &contents[address];
}

void SharedMemory::begin_copy(uint64_t address, int bytes, Party party) {
    update(address, bytes, [&](Cell& cell) {
        if (const char* what = write_race(cell, party)) race(what);
        cell.is_copying = true;
    });
}

void SharedMemory::end_copy(uint64_t address, const void* data, int bytes, Party party) {
    update(address, bytes, [&](Cell& cell) {
        cell.is_copying = cell.is_atomic = false;
        cell.write = {now, party};
    });
    std::memcpy(&contents[address], data, bytes);
}

const uint8_t* SharedMemory::begin_wgmma_read(uint64_t address, Party party) {
    update(address, PIECE, [&](Cell& cell) {
        check_read(cell, party);
        cell.wgmmas++;
    });
    return &contents[address];
}

void SharedMemory::end_wgmma_read(uint64_t address, Party party) {
    update(address, PIECE, [&](Cell& cell) {
        cell.wgmmas--;
        cell.read = joined(cell.read, party);
    });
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
    if (cell.is_copying) race("a read of what cp.async is still writing, with no wait");
    if (!precedes(cell.write, party)) race("a read after another thread's write, with no barrier");
}

// Returns what a write would race with, or null.
inline const char* SharedMemory::write_race(const Cell& cell, Party party) const {
    if (cell.is_copying) return "a write to what cp.async is still writing, with no wait";
    if (cell.wgmmas) return "a write to what wgmma is still reading, with no wait";
    if (!precedes(cell.read, party)) return "a write after another thread's read, with no barrier";
    if (!precedes(cell.write, party)) return "a write after another thread's write, with no barrier";
    return nullptr;
}
