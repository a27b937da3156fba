// Joins what attention_splits gave, of which there are at most 32. Grid: one block to a head of a token.
#include "common.cuh"

extern "C" __global__ void attention_merge(
    float* __restrict__ output, const float* __restrict__ parts, int splits, const int* length, int heads, int size) {
    __shared__ float weights[WARP];
    __shared__ int used;
    const int row = blockIdx.x, lane = threadIdx.x;
    if (row >= *length * heads) return;
    parts += (long long)row * splits * (size + 2);

    if (lane < WARP) {
        const float peak = lane < splits ? parts[lane * (size + 2) + size] : minus_infinity();
        const float sum = lane < splits ? parts[lane * (size + 2) + size + 1] : 0.0f;
        const float weight = __expf(peak - reduce_lanes<WARP>(peak, Largest()));
        const float total = reduce_lanes<WARP>(weight * sum, Sum());
        weights[lane] = total == 0.0f ? 0.0f : weight / total;  // a token that sees no key gets zeros
        // The splits without keys are the last ones, and their values were never written.
        const int last = reduce_lanes<WARP>(sum != 0.0f ? lane : 0, Largest());
        if (lane == 0) used = last + 1;
    }
    __syncthreads();
    for (int column = threadIdx.x; column < size; column += blockDim.x) {
        float merged = 0.0f;
        for (int split = 0; split < used; split++) merged += weights[split] * parts[split * (size + 2) + column];
        output[(long long)row * size + column] = merged;
    }
}
