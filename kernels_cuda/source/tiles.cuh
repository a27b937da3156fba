// Reading a repacked matrix. layout.py draws it: a thread loads one block of one row, 16 bytes at a time, and the
// 16 threads of a tile's rows read neighbouring addresses.
//
// format.cuh is generated for each weight format. It defines BLOCK_BYTES, SLICES, GROUPS, HAS_CODES, HAS_OFFSET,
// decode_codes and decode_values, and may call look_up.

// Each byte of `indexes`, 0 to 15, picks a byte of the table. A permute picks among 8, so a third one joins two.
__device__ __forceinline__ unsigned look_up(
    unsigned indexes, unsigned first, unsigned second, unsigned third, unsigned fourth) {
    const unsigned nibbles = __byte_perm(indexes | indexes >> 4, 0, 0x4420);
    const unsigned low = __byte_perm(first, second, nibbles & 0x7777);
    const unsigned high = __byte_perm(third, fourth, nibbles & 0x7777);
    return __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
}

#include "format.cuh"

constexpr int TILE_ROWS = 16;

struct Block {
    unsigned words[(BLOCK_BYTES + 3) / 4];
};

__device__ __forceinline__ Block load_block(
    const unsigned char* __restrict__ matrix, int tile, int row, int index, int blocks) {
    const unsigned char* start = matrix + ((long long)tile * blocks + index) * (TILE_ROWS * BLOCK_BYTES);
    constexpr int QUADS = BLOCK_BYTES / 16, WORDS = BLOCK_BYTES / 4;
    Block block;
#pragma unroll
    for (int quad = 0; quad < QUADS; quad++) {
        const uint4 loaded = ((const uint4*)start)[quad * TILE_ROWS + row];
        unsigned* words = block.words + 4 * quad;
        words[0] = loaded.x, words[1] = loaded.y, words[2] = loaded.z, words[3] = loaded.w;
    }
#pragma unroll
    for (int word = 4 * QUADS; word < WORDS; word++) {
        block.words[word] = ((const unsigned*)start)[word * TILE_ROWS + row];
    }
    if constexpr (BLOCK_BYTES % 4 == 2) block.words[WORDS] = ((const unsigned short*)start)[2 * WORDS * TILE_ROWS + row];
    if constexpr (BLOCK_BYTES % 4 == 1) block.words[WORDS] = start[4 * WORDS * TILE_ROWS + row];
    return block;
}
