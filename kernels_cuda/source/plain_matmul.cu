// Multiplies a repacked matrix by a few vectors, in the plainest way, to check the fast kernels. A thread takes one
// row, and gives its dot product with each vector and then its sum of squares. The rows of padding count too.
#include "common.cuh"
#include "blocks.cuh"
#include "tiles.cuh"

extern "C" __global__ void plain_matmul(
    float* output, const unsigned char* matrix, const float* vectors, int rows, int columns, int blocks) {
    const long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows) return;
    float sums[VECTORS + 1] = {};
    for (int index = 0; index < blocks; index++) {
        Block block;
        const long long tile = row / TILE_ROWS;
        load_block<BLOCK_BYTES>(
            matrix + (tile * blocks + index) * (TILE_ROWS * BLOCK_BYTES), row % TILE_ROWS, block.words);
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
            float weights[32];
            decode_values(block.words, slice, weights);
            const int first = (index * SLICES + slice) * 32;
#pragma unroll 1
            for (int at = 0; at < 32 && first + at < columns; at++) {
                for (int vector = 0; vector < VECTORS; vector++) {
                    sums[vector] += weights[at] * vectors[(first + at) * VECTORS + vector];
                }
                sums[VECTORS] += weights[at] * weights[at];
            }
        }
    }
    for (int at = 0; at <= VECTORS; at++) output[row * (VECTORS + 1) + at] = sums[at];
}
