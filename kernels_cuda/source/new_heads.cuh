// All that lies between Q, K and V and attention: any RMS norms of their heads, RoPE on the queries and the keys, and
// both writes to the KV cache. A warp takes one head of one token. A lane has every 32nd column, so that the warp has
// one block of a format at a time.
//
// Defined by the launcher: the SIZE of a head, the scopes key_cache and value_cache, whether their types are MIXED, and
// how many of Q, K and V, in that order, have NORMS. That of V has no weight.
#include "rotation.cuh"

constexpr int LANE_COLUMNS = (SIZE + WARP - 1) / WARP;

__device__ __forceinline__ int column_of(int at) { return at * WARP + threadIdx.x % WARP; }

template <class Value> __device__ __forceinline__ void write_columns(Value* target, const float* columns) {
#pragma unroll
    for (int at = 0; at < LANE_COLUMNS; at++) {
        if (column_of(at) < SIZE) narrow(target[column_of(at)], columns[at]);
    }
}

#include_in_scopes "cache_writes.cuh"

struct NormedHead {
    const float *values, *weights;
    float factor;

    __device__ float operator[](int column) const {
        return values[column] * (weights ? weights[column] : 1.0f) * factor;
    }
};

struct NewHeads {
    const float *q, *k, *v, *angles, *q_weight, *k_weight;
    const int* slots;
    int heads, kv_heads, pairs, neox;
    float epsilon;

    __device__ __forceinline__ void write_query(float* target, int token, int head) const {
        float columns[LANE_COLUMNS];
        prepare(columns, q + ((long long)token * heads + head) * SIZE, NORMS > 0, q_weight, token, pairs);
        write_columns(target, columns);
    }

    __device__ __forceinline__ void store(void* keys, void* values, int token, int kv_head, bool is_value) const {
        const float* source = (is_value ? v : k) + ((long long)token * kv_heads + kv_head) * SIZE;
        const long long row = (long long)slots[token] * kv_heads + kv_head;
        float columns[LANE_COLUMNS];
        prepare(columns, source, NORMS > 1 + is_value, is_value ? nullptr : k_weight, token, is_value ? 0 : pairs);
        if (MIXED && is_value) {
            value_cache::store_row(values, row, columns);
        } else {
            key_cache::store_row(is_value ? values : keys, row, columns);
        }
    }

private:
    __device__ __forceinline__ void prepare(
        float* columns, const float* source, bool is_normed, const float* weights, int token, int turned_pairs) const {
        NormedHead head = {source, nullptr, 1.0f};
        if (is_normed) {
            float squares = 0.0f;
#pragma unroll
            for (int at = 0; at < LANE_COLUMNS; at++) {
                const float value = column_of(at) < SIZE ? source[column_of(at)] : 0.0f;
                squares = fmaf(value, value, squares);
            }
            head = {source, weights, rsqrtf(reduce_lanes<WARP>(squares, Sum()) / SIZE + epsilon)};
        }
        const Rotation rotation = {angles + 2LL * token * pairs, turned_pairs, neox != 0};
#pragma unroll
        for (int at = 0; at < LANE_COLUMNS; at++) columns[at] = rotation.turned(head, min(column_of(at), SIZE - 1));
    }
};
