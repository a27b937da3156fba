// Finds each token's rows of an n-gram table, one thread to a head. Grid: tokens, then runs of heads.
#include "common.cuh"

extern "C" __global__ void hash_ngrams(
    int* output, const float* ngrams, const int* multipliers, const int* ranges, const int* length, int heads, int n,
    int boundary) {
    const int token = blockIdx.x, head = blockIdx.y * blockDim.x + threadIdx.x;
    await_earlier_kernels();
    if (token >= *length || head >= heads) return;
    unsigned long long mixed = 0;
    bool is_cut = false;
    for (int back = 0; back < n; back++) {
        const int offset = (int)ngrams[token * n + back];
        is_cut |= back > 0 && offset == 0;
        mixed ^= (boundary + (is_cut ? 0 : offset)) * ((const unsigned long long*)multipliers)[head * n + back];
    }
    output[token * heads + head] = ranges[2 * head] + (int)(mixed % (unsigned)ranges[2 * head + 1]);
}
