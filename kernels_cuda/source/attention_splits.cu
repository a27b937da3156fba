// Split-K attention for a few tokens. Grid: splits, packs of heads, tokens.
//
// A block reads its keys once for a pack of HEADS query heads of a GQA group. A team of lanes takes a few keys at a
// time, as cache_teams.cuh describes, and keeps its own running softmax. A head's sink is the score that the first team
// starts from. The block joins its teams, and the last block of a pack to finish joins the splits. It takes them in
// their own order, so the result does not depend on which block that is.
//
// `partials` is scratch: a Partial for each token, head and split. `arrivals` counts the finished splits of each
// pack, and is all zeros between launches. Defined by the launcher: SIZE, HEADS and THREADS, the types KEY and VALUE
// with their scopes key_cache and value_cache, and whether the scores are CAPPED or BIASED, and the heads have SINKS.
//
// If it STORES, the kernel also does what new_heads.cuh describes. Any token may attend to a slot that another fills in
// this step, even one of another sequence with the same prefix. No block waits for another, though. Each stores for
// itself the new rows that it is about to read, so a row may be written several times, always with the same bytes.
#include "common.cuh"
#include "cache_teams.cuh"
#include_in_scopes "cache_rows.cuh"
#if STORES
#include "new_heads.cuh"
#endif

constexpr int WARPS = THREADS / WARP, TEAMS = THREADS / TEAM, PASS_KEYS = TEAMS * KEYS, QUADS = (SIZE + 3) / 4;
constexpr int SHORTEST_SPLIT = 64;  // keys; a shorter one costs more to merge than it saves
constexpr float NO_SCORE = -1e30f;  // finite, since the difference of two infinities is NaN

// A softmax over some of the keys, for one head.
struct Partial {
    float4 values[QUADS];  // the weighted sum
    float4 weights;        // x is the largest score, and y the sum of weights relative to it
};

// Four columns of one.
struct Quad {
    float4 values, weights;
};

template <class Load> __device__ __forceinline__ Quad join(int count, Load load) {
    constexpr int AHEAD = 8;
    float4 values = {};
    float peak = NO_SCORE, sum = 0.0f;
    for (int first = 0; first < count; first += AHEAD) {
        Quad parts[AHEAD];
        const float old_peak = peak;
#pragma unroll
        for (int ahead = 0; ahead < AHEAD; ahead++) {
            parts[ahead] = load(min(first + ahead, count - 1));
            peak = fmaxf(peak, parts[ahead].weights.x);
        }
        const float fade = __expf(old_peak - peak);
        sum *= fade, values.x *= fade, values.y *= fade, values.z *= fade, values.w *= fade;
#pragma unroll
        for (int ahead = 0; ahead < AHEAD; ahead++) {
            const Quad& part = parts[ahead];
            const float weight = first + ahead < count ? __expf(part.weights.x - peak) : 0.0f;
            sum += weight * part.weights.y;
            values.x += weight * part.values.x, values.y += weight * part.values.y;
            values.z += weight * part.values.z, values.w += weight * part.values.w;
        }
    }
    return {values, {peak, sum}};
}

__device__ __forceinline__ void write_result(float* head, int quad, const Quad& joined) {
    const float sum = joined.weights.y;
    const float inverse = sum == 0.0f ? 0.0f : 1.0f / sum;  // a token that sees no key gets zeros
    const float values[] = {joined.values.x, joined.values.y, joined.values.z, joined.values.w};
#pragma unroll
    for (int at = 0; at < 4; at++) {
        if (4 * quad + at < SIZE) head[4 * quad + at] = values[at] * inverse;
    }
}

// From each lane's products with the team's keys, the whole score of its squad's key. Each step halves what is left.
__device__ __forceinline__ float own_score(float* products) {
#pragma unroll
    for (int other = KEYS / 2; other > 0; other /= 2) {
#pragma unroll
        for (int at = 0; at < other; at++) products[at] += from_squad(other, products[at + other]);
    }
    return reduce_lanes<SQUAD>(products[0], Sum());
}

#if STORES
// Store one KV head of the tokens whose slots are among the `count` in `table`, and of `own_token` if there is one.
// `partial_masks` is shared memory for a word of each warp. It ends with a barrier.
__device__ __forceinline__ void store_new_rows(
    const NewHeads& new_heads, KEY* keys, VALUE* values, int kv_head, int tokens, int own_token, const int* table,
    int count, unsigned* partial_masks) {
    for (int first = 0; first < tokens; first += 32) {
        const int bits = min(32, tokens - first);
        unsigned mask = first <= own_token && own_token < first + bits ? 1u << (own_token - first) : 0u;
        for (int index = threadIdx.x; index < count; index += THREADS) {
            const int slot = table[index];
            for (int bit = 0; bit < bits; bit++) mask |= (unsigned)(new_heads.slots[first + bit] == slot) << bit;
        }
        mask = reduce_block(mask, Either(), 0u, partial_masks);
#pragma unroll 1
        for (int row = threadIdx.x / WARP; row < 2 * bits && mask >> row / 2; row += WARPS) {
            if (mask >> row / 2 & 1) new_heads.store(keys, values, first + row / 2, kv_head, row % 2);
        }
        __syncthreads();
    }
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS) attention_splits(
    float* output, float* partials, int* arrivals, const float* q, KEY* keys, VALUE* values, const int* table,
    const int* spans, const int* length, int heads, int kv_heads, float scale, float softcap, const float* sinks,
    const float* bias, int bias_heads, int bias_width, const float* k, const float* v, const float* angles,
    const float* q_weight, const float* k_weight, const int* slots, int pairs, int neox, float epsilon) {
    __shared__ Partial team_partials[HEADS][TEAMS];
    __shared__ bool is_last;
    const int split = blockIdx.x, first_head = blockIdx.y * HEADS, token = blockIdx.z, team = threadIdx.x / TEAM;
    await_earlier_kernels();
    const int span_start = spans[2 * token], span = spans[2 * token + 1] - span_start, tokens = *length;
    if (token >= tokens) return;

    const int split_keys = max(SHORTEST_SPLIT, ((span - 1) / ((int)gridDim.x * PASS_KEYS) + 1) * PASS_KEYS);
    const int splits = (span - 1) / split_keys + 1, count = min(split_keys, span - split * split_keys);
    if (split >= splits) return;
    const long long first_row = (long long)token * heads + first_head;
    const int kv_head = first_head / (heads / kv_heads), own_key = team * KEYS + own_squad();
    table += span_start + split * split_keys;
    const key_cache::CacheHead own_keys(keys, kv_head, kv_heads);
    const value_cache::CacheHead own_values(values, kv_head, kv_heads);

    const auto slot_of = [&](int index) { return table[min(index, count - 1)]; };
    int slot = slot_of(own_key), next_slot = slot_of(own_key + PASS_KEYS);

#if STORES
    __shared__ float pack_queries[HEADS * SIZE];
    __shared__ unsigned partial_masks[WARPS];
    const NewHeads new_heads = {q, k, v, angles, q_weight, k_weight, slots, heads, kv_heads, pairs, neox, epsilon};
    for (int head = threadIdx.x / WARP; head < HEADS; head += WARPS) {
        new_heads.write_query(pack_queries + head * SIZE, token, first_head + head);
    }
    own_keys.prefetch(slot), own_values.prefetch(slot);
    const int own_token = split == splits - 1 ? token : -1;  // which is stored even if no span holds it
    store_new_rows(new_heads, keys, values, kv_head, tokens, own_token, table, count, partial_masks);
#else
    const float* pack_queries = q + first_row * SIZE;
#endif

    // Rows are asked for as soon as their registers are free, a pass before their use, and slots a pass before that.
    key_cache::CacheRows key_rows;
    value_cache::CacheRows value_rows;
    key_rows.load(own_keys, slot);
    value_rows.load(own_values, slot);

    float queries[HEADS][COLUMNS], outputs[HEADS][COLUMNS] = {}, peaks[HEADS], sums[HEADS];
#pragma unroll
    for (int head = 0; head < HEADS; head++) {
        const bool has_sink = SINKS && split == 0 && team == 0;
        peaks[head] = has_sink ? fmaxf(sinks[first_head + head], NO_SCORE) : NO_SCORE, sums[head] = has_sink;
#pragma unroll
        for (int at = 0; at < COLUMNS; at++) {
            const int column = key_cache::first_column() + at;
            queries[head][at] = column < SIZE ? pack_queries[head * SIZE + column] * scale : 0.0f;
        }
    }

    // Every team makes every pass, since the shuffles need whole warps.
    for (int first_key = 0; first_key < count; first_key += PASS_KEYS) {
        const int index = first_key + own_key;
        const bool has_next = first_key + PASS_KEYS < count;
        slot = next_slot, next_slot = slot_of(index + 2 * PASS_KEYS);

        float columns[COLUMNS], products[HEADS][KEYS] = {}, weights[HEADS];
        key_rows.unpack();
#pragma unroll
        for (int other = 0; other < KEYS; other++) {
            key_rows.widened(other, columns);
#pragma unroll
            for (int head = 0; head < HEADS; head++) {
#pragma unroll
                for (int at = 0; at < COLUMNS; at++) products[head][other] += queries[head][at] * columns[at];
            }
        }
        if (has_next) key_rows.load(own_keys, slot);

#pragma unroll
        for (int head = 0; head < HEADS; head++) {
            float score = own_score(products[head]);
            if (CAPPED) score = softcap * tanhf(score / softcap);
            if (BIASED) {
                const long long bias_row = (long long)token * bias_heads + (bias_heads > 1 ? first_head + head : 0);
                const int column = split * split_keys + min(index, count - 1) - max(0, span - bias_width);
                score += bias[bias_row * bias_width + max(0, column)];
            }
            score = index < count ? score : minus_infinity();
            float peak = fmaxf(peaks[head], score);
#pragma unroll
            for (int other = 1; other < KEYS; other *= 2) peak = fmaxf(peak, from_squad(other, peak));
            const float fade = __expf(peaks[head] - peak);
            weights[head] = __expf(score - peak), peaks[head] = peak, sums[head] *= fade;
#pragma unroll
            for (int at = 0; at < COLUMNS; at++) outputs[head][at] *= fade;
        }

        value_rows.unpack();
#pragma unroll
        for (int other = 0; other < KEYS; other++) {
            value_rows.widened(other, columns);
#pragma unroll
            for (int head = 0; head < HEADS; head++) {
                const float weight = from_squad(other, weights[head]);
                sums[head] += weight;
#pragma unroll
                for (int at = 0; at < COLUMNS; at++) outputs[head][at] += weight * columns[at];
            }
        }
        if (has_next) value_rows.load(own_values, slot);
    }

#pragma unroll
    for (int head = 0; head < HEADS; head++) {
        Partial& own = team_partials[head][team];
        if (threadIdx.x % TEAM == 0) own.weights = {peaks[head], sums[head]};
#pragma unroll
        for (int at = 0; at < COLUMNS; at += 4) {
            const float* four = outputs[head] + at;
            const int quad = (value_cache::first_column() + at) / 4;
            if (quad < QUADS) own.values[quad] = {four[0], four[1], four[2], four[3]};
        }
    }
    __syncthreads();
    Partial* split_partials = (Partial*)partials + first_row * gridDim.x;
    for (int at = threadIdx.x; at < HEADS * QUADS; at += THREADS) {
        const int head = at / QUADS, quad = at % QUADS;
        const Quad joined = join(TEAMS, [&](int other) {
            return Quad{team_partials[head][other].values[quad], team_partials[head][other].weights};
        });
        if (splits == 1) {
            write_result(output + (first_row + head) * SIZE, quad, joined);
        } else {
            Partial& own = split_partials[head * gridDim.x + split];
            own.values[quad] = joined.values;
            if (quad == 0) own.weights = joined.weights;
        }
    }
    if (splits == 1) return;

    // The first fence publishes this block's writes before it is counted. The second orders the reads after the count.
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        int* arrived = arrivals + token * gridDim.y + blockIdx.y;
        is_last = atomicAdd(arrived, 1) == splits - 1;
        if (is_last) *arrived = 0;
        __threadfence();
    }
    __syncthreads();
    if (!is_last) return;
    for (int at = threadIdx.x; at < HEADS * QUADS; at += THREADS) {
        const int head = at / QUADS, quad = at % QUADS;
        const Partial* parts = split_partials + head * gridDim.x;
        const Quad joined = join(splits, [&](int other) {
            return Quad{__ldcg(&parts[other].values[quad]), __ldcg(&parts[other].weights)};
        });
        write_result(output + (first_row + head) * SIZE, quad, joined);
    }
}
