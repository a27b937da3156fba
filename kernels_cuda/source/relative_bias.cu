// Computes attention's bias for the last keys of each token's span. Grid: heads of tokens, then runs of columns.
#include "common.cuh"

extern "C" __global__ void relative_bias(
    float* output, const float* x, const float* table, const float* sinks, const int* positions, const int* length,
    int heads, int size, int width) {
    const long long row = blockIdx.x;
    const int column = blockIdx.y * blockDim.x + threadIdx.x, token = blockIdx.x / heads;
    await_earlier_kernels();
    if (token >= *length || column >= width) return;
    const int source = column + max(0, width - 1 - positions[token]);
    float total = 0.0f;
    if (source < width) {
        total = -sinks[row];
#pragma unroll 8
        for (int at = 0; at < size; at++) total += x[row * size + at] * table[(long long)at * width + source];
    }
    output[row * width + column] = total;
}
