// The mean over a token's residual streams of `x * sigmoid(gates)`. Grid: tokens, then runs of columns.
#include "common.cuh"
#include "functions.cuh"

extern "C" __global__ void mix_streams(
    float* output, const float* x, const float* gates, const int* length, int streams, int width) {
    const long long token = blockIdx.x;
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    await_earlier_kernels();
    if (token >= *length || column >= width) return;
    float total = 0.0f;
#pragma unroll 4
    for (int stream = 0; stream < streams; stream++) {
        const long long at = (token * streams + stream) * width + column;
        total += x[at] * op::sigmoid(gates[at]);
    }
    output[token * width + column] = total / streams;
}
