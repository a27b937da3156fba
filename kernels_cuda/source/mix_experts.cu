// Sums a token's experts, weighted by their probabilities. Grid: tokens, then runs of columns.
// `addend` has `period` rows that repeat; with none, it is not read.
// Defined by the launcher: SOFTMAX and SIGMOID, with neither of which each weight is 1, and NORMALIZES.
#include "common.cuh"
#include "functions.cuh"

extern "C" __global__ void mix_experts(
    float* output, const float* __restrict__ results, const float* __restrict__ scores, const int* __restrict__ ids,
    const float* addend, int period, const int* length, int experts, int used, int width, float scale) {
    const long long token = blockIdx.x;
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    await_earlier_kernels();
    if (token >= *length) return;
    results += token * used * width + column, scores += token * experts, ids += token * used;

    // Each thread finds the few weights for itself, which is quicker than to wait for another that does. Only a softmax
    // over all experts is shared, within a warp.
    float peak = minus_infinity(), divisor = NORMALIZES ? (SOFTMAX ? 0.0f : 1e-20f) : 1.0f, total = 0.0f;
    if (SOFTMAX && !NORMALIZES) {
        float sum = 0.0f;
        for (int expert = threadIdx.x % WARP; expert < experts; expert += WARP) peak = fmaxf(peak, scores[expert]);
        peak = reduce_lanes<WARP>(peak, Largest());
        for (int expert = threadIdx.x % WARP; expert < experts; expert += WARP) sum += expf(scores[expert] - peak);
        divisor = reduce_lanes<WARP>(sum, Sum());
    }
    if (column >= width) return;
    const float added = period ? addend[token % period * width + column] : 0.0f;
    if (SOFTMAX && NORMALIZES) {
#pragma unroll 8
        for (int place = 0; place < used; place++) peak = fmaxf(peak, scores[ids[place]]);
    }
#pragma unroll 8
    for (int place = 0; place < used; place++) {
        const float score = scores[ids[place]];
        const float weight = SOFTMAX ? expf(score - peak) : SIGMOID ? op::logistic(score) : 1.0f;
        if (NORMALIZES) divisor += weight;
        total += weight * results[(long long)place * width];
    }
    output[token * width + column] = total / divisor * scale + added;
}
