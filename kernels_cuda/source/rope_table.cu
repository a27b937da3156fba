// Writes RoPE's table of [tokens, 2, pairs]: a token's cosines, then its sines. Grid: tokens, then runs of pairs.
// There is a position for each token, or with `is_per_pair` for each of its pairs.
#include "common.cuh"

extern "C" __global__ void rope_table(
    float* table, const int* positions, const float* frequencies, const int* length, int pairs, float magnitude,
    int is_per_pair) {
    const int token = blockIdx.x, pair = blockIdx.y * blockDim.x + threadIdx.x;
    await_earlier_kernels();
    if (token >= *length || pair >= pairs) return;
    float sine, cosine;
    sincosf(positions[is_per_pair ? 1LL * token * pairs + pair : token] * frequencies[pair], &sine, &cosine);
    table[2LL * token * pairs + pair] = cosine * magnitude;
    table[(2LL * token + 1) * pairs + pair] = sine * magnitude;
}
