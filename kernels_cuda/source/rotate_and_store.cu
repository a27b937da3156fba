// Does what new_heads.cuh describes, for attention that does not do that itself.
// Grid: tokens, then the heads of Q, of K and of V, with a warp for each.
#include "common.cuh"
#include "new_heads.cuh"

extern "C" __global__ void rotate_and_store(
    float* output, KEY* keys, VALUE* values, const float* q, const int* length, int heads, int kv_heads,
    const float* k, const float* v, const float* angles, const float* q_weight, const float* k_weight, const int* slots,
    int pairs, int neox, float epsilon) {
    await_earlier_kernels();
    const int token = blockIdx.x, head = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
    if (token >= *length) return;
    const NewHeads new_heads = {q, k, v, angles, q_weight, k_weight, slots, heads, kv_heads, pairs, neox, epsilon};
    if (head < heads) {
        new_heads.write_query(output + ((long long)token * heads + head) * SIZE, token, head);
    } else if (head < heads + 2 * kv_heads) {
        new_heads.store(keys, values, token, (head - heads) % kv_heads, head >= heads + kv_heads);
    }
}
