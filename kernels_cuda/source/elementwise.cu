// `x` is [*length * inner, width], and `other` has `period` rows that repeat. Grid: rows, then runs of columns.
// Defined by the launcher: COMBINE, which names one of the functions below.
#include "common.cuh"

__device__ __forceinline__ float add(float x, float other) { return x + other; }
__device__ __forceinline__ float mul(float x, float other) { return x * other; }
__device__ __forceinline__ float swiglu(float gate, float up) { return gate / (1.0f + expf(-gate)) * up; }

extern "C" __global__ void elementwise(
    float* output, const float* x, const float* other, int period, const int* length, int inner, int width) {
    const int row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
    if (row >= *length * inner || column >= width) return;
    const long long at = (long long)row * width + column;
    output[at] = COMBINE(x[at], other[(long long)(row % period) * width + column]);
}
