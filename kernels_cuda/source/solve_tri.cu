// Solves lower triangular systems by forward substitution. A block is one warp, which takes one column of one system.
// Grid: systems times columns.
#include "common.cuh"

extern "C" __global__ void solve_tri(
    float* output, const float* triangles, const float* right, const int* length, int size, int columns) {
    const int system = blockIdx.x / columns;
    if (system >= *length) return;
    const long long start = (long long)system * size * columns + blockIdx.x % columns;
    for (int row = 0; row < size; row++) {
        const float* factors = triangles + ((long long)system * size + row) * size;
        float total = 0.0f;
        for (int known = threadIdx.x; known < row; known += WARP) {
            total += factors[known] * output[start + (long long)known * columns];
        }
        total = reduce_lanes<WARP>(total, Sum());
        // The lane that will read this value is the one that writes it, so no barrier is needed.
        const long long at = start + (long long)row * columns;
        if (threadIdx.x == row % WARP) output[at] = (right[at] - total) / factors[row];
    }
}
