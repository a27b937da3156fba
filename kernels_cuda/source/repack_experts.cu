// Puts experts in place, in this device's layout. Grid: the tiles of an expert, then moves.
//
// A move is a place in `target`, and a source: the number of an expert that has `arrived` in the host's layout, or the
// complement of a slot of `cached`, whose tiles are copied as they are. For each `unit` bytes of a tile, `order` has
// their offset in the host's tile, or -1 for padding. The host's last tile may lack the rows that are padding.
#include "common.cuh"

template <class Unit> __device__ unsigned gathered(const unsigned char* tile, const int* order, int word, int size) {
    constexpr int UNITS = 4 / sizeof(Unit);
    unsigned value = 0;
#pragma unroll
    for (int at = 0; at < UNITS; at++) {
        const int offset = order[word * UNITS + at];
        if (offset >= 0 && offset < size) value |= (unsigned)*(const Unit*)(tile + offset) << (32 / UNITS * at);
    }
    return value;
}

extern "C" __global__ void repack_experts(
    int* target, const unsigned char* arrived, const int* cached, const int* __restrict__ order, const int* moves,
    const int* length, int unit, int tile_words, int host_tile_bytes, int host_expert_bytes) {
    if (blockIdx.y >= *length) return;
    const long long place = moves[2 * blockIdx.y], source = moves[2 * blockIdx.y + 1];
    target += (place * gridDim.x + blockIdx.x) * tile_words;
    if (source < 0) {
        cached += (~source * gridDim.x + blockIdx.x) * tile_words;
        for (int word = threadIdx.x; word < tile_words; word += blockDim.x) target[word] = cached[word];
        return;
    }
    const int start = blockIdx.x * host_tile_bytes, size = host_expert_bytes - start;
    arrived += source * host_expert_bytes + start;
    for (int word = threadIdx.x; word < tile_words; word += blockDim.x) {
        target[word] = unit == 4   ? gathered<unsigned>(arrived, order, word, size)
                       : unit == 2 ? gathered<unsigned short>(arrived, order, word, size)
                                   : gathered<unsigned char>(arrived, order, word, size);
    }
}
