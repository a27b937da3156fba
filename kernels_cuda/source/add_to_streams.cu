// Adds a token's row of `y` to each of its residual streams, times `2 * sigmoid(gate / streams)`.
// Grid: the streams of all tokens, then runs of columns.
#include "common.cuh"
#include "functions.cuh"

extern "C" __global__ void add_to_streams(
    float* output, const float* x, const float* y, const float* gates, const int* length, int streams, int width) {
    const long long row = blockIdx.x, token = blockIdx.x / streams;
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    await_earlier_kernels();
    if (token >= *length || column >= width) return;
    const float weight = 2.0f * op::sigmoid(gates[row] / streams);
    output[row * width + column] = x[row * width + column] + weight * y[token * width + column];
}
