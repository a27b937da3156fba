// Does all that lies between Q, K and V and attention: any RMS norms of their heads, RoPE on the queries and the keys,
// and both writes to the KV cache.
// Grid: tokens, then the heads of Q, of K and of V. A thread has one column, so a warp has one block of a format.
//
// Defined by the launcher: the type CACHE, whether it is QUANTIZED, and if so what encode.cuh asks for; and how many
// of Q, K and V, in that order, have NORMS. That of V has no weight.
#include "common.cuh"
#include "rotation.cuh"
#if QUANTIZED
#include "encode.cuh"
#endif

constexpr int MAX_SIZE = 512;

extern "C" __global__ void __launch_bounds__(MAX_SIZE) rotate_and_store(
    float* __restrict__ output, CACHE* keys, CACHE* values, const float* __restrict__ q, const float* __restrict__ k,
    const float* __restrict__ v, const int* slots, const float* __restrict__ table, int pairs, const int* length,
    int heads, int kv_heads, int size, int neox, const float* q_weight, const float* k_weight, float epsilon) {
    const int token = blockIdx.x, column = threadIdx.x;
    if (token >= *length) return;
    const bool is_query = blockIdx.y < heads, is_value = blockIdx.y >= heads + kv_heads;
    const int head = blockIdx.y - (is_query ? 0 : is_value ? heads + kv_heads : heads);
    const long long start = ((long long)token * (is_query ? heads : kv_heads) + head) * size;
    const long long row = (long long)slots[token] * kv_heads + head;

    const float* source = (is_query ? q : is_value ? v : k) + start;
    if (NORMS > (is_query ? 0 : is_value ? 2 : 1)) {
        __shared__ float partial_squares[WARP], normed[MAX_SIZE];
        const float own = column < size ? source[column] : 0.0f;
        const float weight = column < size && !is_value ? (is_query ? q_weight : k_weight)[column] : 1.0f;
        normed[column] = own * weight * rsqrtf(reduce_block(own * own, Sum(), 0.0f, partial_squares) / size + epsilon);
        __syncthreads();
        source = normed;
    }
    if (column >= size) return;
    const Rotation rotation = {table + 2LL * token * pairs, is_value ? 0 : pairs, neox != 0};
    const float value = rotation.turned(source, column);
    if (is_query) {
        output[start + column] = value;
        return;
    }
    CACHE* cache = is_value ? values : keys;
#if QUANTIZED
    __shared__ float whole_head[MAX_SIZE];
    whole_head[column] = value;
    __syncthreads();
    encode_block(cache + (row * (size / WARP) + column / WARP) * BLOCK_BYTES, whole_head + column / WARP * WARP);
#else
    narrow(cache[row * size + column], value);
#endif
}
