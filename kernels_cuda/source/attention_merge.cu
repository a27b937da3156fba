// Merges the splits of latent attention, in their own order. Grid: heads of tokens, then runs of columns.
// A split's row is its weighted sum, its largest score as a power of two, and its sum of weights. One with no weights
// had no keys, and has no weighted sum. Those come last.
#include "common.cuh"

extern "C" __global__ void attention_merge(
    float* output, const float* partials, const int* length, int heads, int splits, int size) {
    const long long row = blockIdx.x;
    const int column = blockIdx.y * blockDim.x + threadIdx.x, stride = size + 2;
    await_earlier_kernels();
    if (row >= *length * heads || column >= size) return;
    const float* first = partials + row * splits * stride;

    int used = 0;
    float peak = minus_infinity(), total = 0.0f, sum = 0.0f;
#pragma unroll 8
    for (int split = 0; split < splits; split++) {
        peak = fmaxf(peak, first[split * stride + size]);
        used += first[split * stride + size + 1] != 0.0f;
    }
#pragma unroll 8
    for (int split = 0; split < used; split++) {
        const float* own = first + split * stride;
        const float weight = __expf((own[size] - peak) * 0.6931471806f);
        total += weight * own[column], sum += weight * own[size + 1];
    }
    output[row * size + column] = total / sum;
}
