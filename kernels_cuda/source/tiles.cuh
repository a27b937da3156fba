// Reading a repacked matrix. layout.py draws it: a thread loads one block of one row, 16 bytes at a time, and the
// 16 threads of a tile's rows read neighbouring addresses.
#include "blocks.cuh"

constexpr int TILE_ROWS = 16;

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
