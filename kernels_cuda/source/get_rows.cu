// Dequantizes rows of a repacked matrix, one thread to a block of the format. Grid: rows, then runs of blocks.
#include "common.cuh"
#include "blocks.cuh"
#include "tiles.cuh"

extern "C" __global__ void get_rows(
    float* __restrict__ output, const unsigned char* __restrict__ matrix, const int* indexes, const int* length,
    int inner, int columns, int blocks) {
    const int row = blockIdx.x, index = blockIdx.y * blockDim.x + threadIdx.x;
    await_earlier_kernels();
    if (row >= *length * inner || index >= blocks) return;
    const long long tile = indexes[row] / TILE_ROWS;
    Block block;
    load_block<BLOCK_BYTES>(
        matrix + (tile * blocks + index) * (TILE_ROWS * BLOCK_BYTES), indexes[row] % TILE_ROWS, block.words);
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++) {
        float values[32];
        decode_values(block.words, slice, values);
#pragma unroll
        for (int value = 0; value < 32; value++) {
            const int column = (index * SLICES + slice) * 32 + value;
            if (column < columns) output[(long long)row * columns + column] = values[value];
        }
    }
}
