// norm, rms_norm and l2_norm, one block to a row. `weight` has `period` rows that repeat; with none, it is not read.
// Defined by the launcher: whether rows are CENTERED first, and whether they get UNIT length.
#include "common.cuh"

extern "C" __global__ void normalize(
    float* output, const float* x, const float* weight, int period, const int* length, int inner, int width,
    float epsilon) {
    __shared__ float partial_sums[WARP];
    __shared__ float partial_squares[WARP];
    const int row = blockIdx.x;
    if (row >= *length * inner) return;
    x += (long long)row * width;
    output += (long long)row * width;
    if (period) weight += (long long)(row % period) * width;

    float center = 0.0f, squares = 0.0f;
    if (CENTERED) {
        for (int column = threadIdx.x; column < width; column += blockDim.x) center += x[column];
        center = reduce_block(center, Sum(), 0.0f, partial_sums) / width;
    }
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
        squares += (x[column] - center) * (x[column] - center);
    }
    squares = reduce_block(squares, Sum(), 0.0f, partial_squares);
    const float scale = UNIT ? 1.0f / Largest()(epsilon, sqrtf(squares)) : rsqrtf(squares / width + epsilon);
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
        output[column] = (x[column] - center) * scale * (period ? weight[column] : 1.0f);
    }
}
