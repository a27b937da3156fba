// A block's shared memory, which refuses every access that races with another.
//
// Each cell remembers its last write and its reads. Two accesses, of which one writes, need a barrier between them
// unless one thread made both. So a missing barrier is found whatever order the warps happened to run in.
// A piece of 16 bytes is one cell, until a narrower access splits it.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "fault.h"

// Who makes an access.
struct Party {
    static constexpr int8_t SEVERAL = -1;     // different warps or lanes, between which nothing was ordered
    static constexpr int8_t WHOLE_WARP = -2;  // the lanes together, as in `ldmatrix`

    int8_t warp, lane;
};

class SharedMemory {
public:
    explicit SharedMemory(uint32_t size);

    void begin_block();
    void synchronize_block() { block_synchronized = ++now; }
    void synchronize_warp(int warp) { warp_synchronized[warp] = ++now; }

    const uint8_t* load(uint64_t address, int bytes, Party party);
    void store(uint64_t address, const void* data, int bytes, Party party);
    uint8_t* atomic(uint64_t address, int bytes, Party party);

    // From its start to its wait, nothing may touch what `cp.async` writes, or write what `wgmma` reads.
    void begin_copy(uint64_t address, int bytes, Party party);
    void end_copy(uint64_t address, const void* data, int bytes, Party party);
    const uint8_t* begin_wgmma_read(uint64_t address, Party party);
    void end_wgmma_read(uint64_t address, Party party);

private:
    struct [[gnu::packed]] Access {
        uint32_t time;
        Party party;
    };

    struct Cell {
        Access write, read;
        uint16_t wgmmas;  // that are in flight
        bool is_copying, is_atomic;
    };

    Cell& cell_at(uint64_t piece, int offset) { return cells[offset * cell_bytes.size() + piece]; }
    void split(uint64_t piece, int bytes);
    template <class Change> void update(uint64_t address, int bytes, Change change);
    bool precedes(Access earlier, Party party) const;
    Access joined(Access earlier, Party party) const;
    void check_read(const Cell& cell, Party party) const;
    const char* write_race(const Cell& cell, Party party) const;

    std::vector<uint8_t> contents;
    std::vector<uint8_t> cell_bytes;  // for each piece
    std::unique_ptr<Cell[]> cells;    // by their offset in a piece first, so that whole pieces lie together
    uint32_t now = 0, block_synchronized = 0;  // the clock ticks at each barrier
    std::array<uint32_t, 32> warp_synchronized = {};
};
