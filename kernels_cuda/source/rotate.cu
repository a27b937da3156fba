// Rope, by the table that rope_table made. Grid: tokens, then runs of a token's values, two to a thread.
#include "common.cuh"

extern "C" __global__ void rotate(
    float* output, const float* x, const float* table, int pairs, const int* length, int heads, int size, int neox) {
    const int token = blockIdx.x, index = blockIdx.y * blockDim.x + threadIdx.x;
    const int threads_per_head = (size + 1) / 2, head = index / threads_per_head, pair = index % threads_per_head;
    if (token >= *length || head >= heads) return;
    x += ((long long)token * heads + head) * size;
    output += ((long long)token * heads + head) * size;
    if (pair >= pairs) {
        for (int column = 2 * pair; column < min(2 * pair + 2, size); column++) output[column] = x[column];
        return;
    }
    const int first_at = neox ? pair : 2 * pair, second_at = neox ? pair + pairs : 2 * pair + 1;
    const float cosine = table[2LL * token * pairs + pair], sine = table[(2LL * token + 1) * pairs + pair];
    const float first = x[first_at], second = x[second_at];
    output[first_at] = first * cosine - second * sine;
    output[second_at] = first * sine + second * cosine;
}
