// One block to a row. `weight` has `period` rows that repeat; with none, it is not read.
#include "common.cuh"

extern "C" __global__ void rms_norm(
    float* output, const float* x, const float* weight, int period, const int* length, int inner, int width,
    float epsilon) {
    __shared__ float partial[WARP];
    const int row = blockIdx.x;
    if (row >= *length * inner) return;
    x += (long long)row * width;
    output += (long long)row * width;
    if (period) weight += (long long)(row % period) * width;

    float squares = 0.0f;
    for (int column = threadIdx.x; column < width; column += blockDim.x) squares += x[column] * x[column];
    const float scale = rsqrtf(reduce_block(squares, Sum(), 0.0f, partial) / width + epsilon);
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
        output[column] = x[column] * scale * (period ? weight[column] : 1.0f);
    }
}
