// A batched matmul: output[b] = x[b] @ matrices[choices[b]].T, in plain float32.
// 16 by 16 threads take a tile of 64 by 64. Grid: batches times tiles of tokens times tiles of rows.
#include "common.cuh"

constexpr int SIDE = 16, EACH = 4, TILE = SIDE * EACH;

extern "C" __global__ void __launch_bounds__(SIDE * SIDE) batched_product(
    float* __restrict__ output, const float* __restrict__ matrices, const float* __restrict__ x, const int* choices,
    const int* length, int tokens, int rows, int columns) {
    __shared__ float x_tile[TILE][SIDE + 1];  // the odd width keeps a column's values in different banks
    __shared__ float matrix_tile[TILE][SIDE + 1];
    const int row_tiles = (rows + TILE - 1) / TILE, token_tiles = (tokens + TILE - 1) / TILE;
    const int batch = blockIdx.x / row_tiles / token_tiles, across = threadIdx.x % SIDE, down = threadIdx.x / SIDE;
    const int first_row = blockIdx.x % row_tiles * TILE, first_token = blockIdx.x / row_tiles % token_tiles * TILE;
    if (batch >= *length) return;
    matrices += ((long long)choices[batch] * rows + first_row) * columns;
    x += ((long long)batch * tokens + first_token) * columns;

    float totals[EACH][EACH] = {};
    for (int start = 0; start < columns; start += SIDE) {
#pragma unroll
        for (int line = down; line < TILE; line += SIDE) {
            const long long at = (long long)line * columns + start + across;
            x_tile[line][across] = start + across < columns && first_token + line < tokens ? x[at] : 0.0f;
            matrix_tile[line][across] = start + across < columns && first_row + line < rows ? matrices[at] : 0.0f;
        }
        __syncthreads();
        for (int column = 0; column < SIDE; column++) {
#pragma unroll
            for (int cell = 0; cell < EACH * EACH; cell++) {
                const int token = cell / EACH, row = cell % EACH;
                totals[token][row] += x_tile[token * SIDE + down][column] * matrix_tile[row * SIDE + across][column];
            }
        }
        __syncthreads();
    }
#pragma unroll
    for (int cell = 0; cell < EACH * EACH; cell++) {
        const int token = first_token + cell / EACH * SIDE + down, row = first_row + cell % EACH * SIDE + across;
        if (token >= tokens || row >= rows) continue;
        output[((long long)batch * tokens + token) * rows + row] = totals[cell / EACH][cell % EACH];
    }
}
