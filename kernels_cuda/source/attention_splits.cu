// Attention for a few tokens, with the context cut into splits. Grid: splits, bundles of heads, tokens.
//
// A block reads its keys once for a bundle of HEADS query heads that share them. A team of neighbouring lanes takes one
// key at a time, 8 or 16 columns to a lane, and keeps its own running softmax. The teams are joined at the end.
//
// `output` is [tokens, heads, splits, SIZE + 2]: the weighted sum of values, the largest score, the sum of weights.
// A split with no keys writes only the last two. A head's sink is the score that the first team starts from.
//
// Defined by the launcher: CACHE, SIZE, HEADS and THREADS, and whether the cache is QUANTIZED, the scores CAPPED or
// BIASED, and the heads have SINKS.
#include "common.cuh"

constexpr int COLUMNS = SIZE <= 256 ? 8 : 16;
constexpr int TEAM = SIZE <= 32 ? 4 : SIZE <= 64 ? 8 : SIZE <= 128 ? 16 : 32;
constexpr int TEAMS = THREADS / TEAM;
constexpr int IN_FLIGHT = 2;        // keys for each team
constexpr int SHORTEST_SPLIT = 64;  // keys; a shorter one costs more to merge than it saves
constexpr float NO_SCORE = -1e30f;  // finite, since the difference of two infinities is NaN

#if QUANTIZED
#include "blocks.cuh"

constexpr int HEAD_STRIDE = SIZE / 32 * BLOCK_BYTES;

__device__ __forceinline__ void load_columns(const CACHE* __restrict__ row, int first, float* widened) {
    first = min(first, SIZE - COLUMNS);
    unsigned codes[8];
    float factors[1][1 + HAS_OFFSET];
    decode_codes(load_plain_block(row + first / 32 * BLOCK_BYTES).words, 0, codes, factors);
#pragma unroll
    for (int word = 0; word < COLUMNS / 4; word++) {
        unsigned four = codes[word];  // chosen by selects, since a run-time index would put the array in memory
#pragma unroll
        for (int start = COLUMNS; start < 32; start += COLUMNS) {
            four = first % 32 == start ? codes[start / 4 + word] : four;
        }
#pragma unroll
        for (int at = 0; at < 4; at++) {
            const float scaled = factors[0][0] * (signed char)(four >> 8 * at);
            widened[4 * word + at] = HAS_OFFSET ? scaled + factors[0][HAS_OFFSET] : scaled;
        }
    }
}
#else
constexpr int HEAD_STRIDE = SIZE;

struct __align__(16) Columns {
    CACHE values[COLUMNS];
};

__device__ __forceinline__ void load_columns(const CACHE* __restrict__ row, int first, float* widened) {
    if constexpr (SIZE % COLUMNS == 0) {
        // A lane past the end reads the last columns again. Its queries are zero, and its outputs are dropped.
        const Columns loaded = *(const Columns*)(row + min(first, SIZE - COLUMNS));
#pragma unroll
        for (int at = 0; at < COLUMNS; at++) widened[at] = widen(loaded.values[at]);
    } else {
#pragma unroll
        for (int at = 0; at < COLUMNS; at++) widened[at] = widen(row[min(first + at, SIZE - 1)]);
    }
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS) attention_splits(
    float* __restrict__ output, const float* __restrict__ q, const CACHE* __restrict__ keys,
    const CACHE* __restrict__ values, const int* __restrict__ table, const int* __restrict__ spans, const int* length,
    int heads, int key_heads, float scale, float softcap, const float* __restrict__ sinks,
    const float* __restrict__ bias, int bias_heads, int bias_width) {
    __shared__ float team_outputs[TEAMS][TEAM * COLUMNS];
    __shared__ float team_peaks[TEAMS];
    __shared__ float team_sums[TEAMS];
    const int split = blockIdx.x, splits = gridDim.x, first_head = blockIdx.y * HEADS, token = blockIdx.z;
    const int team = threadIdx.x / TEAM, first_column = threadIdx.x % TEAM * COLUMNS;
    if (token >= *length) return;

    const int span = spans[2 * token + 1] - spans[2 * token], split_keys = max(SHORTEST_SPLIT, (span - 1) / splits + 1);
    const int count = min(split_keys, span - split * split_keys), head_stride = splits * (SIZE + 2);
    output += ((long long)token * heads + first_head) * head_stride + split * (SIZE + 2);
    if (count <= 0) {
        if (threadIdx.x < HEADS) {
            output[threadIdx.x * head_stride + SIZE] = NO_SCORE;
            output[threadIdx.x * head_stride + SIZE + 1] = 0.0f;
        }
        return;
    }
    table += spans[2 * token] + split * split_keys;
    q += ((long long)token * heads + first_head) * SIZE;
    const int key_head = first_head / (heads / key_heads);

    float queries[HEADS][COLUMNS], outputs[HEADS][COLUMNS], peaks[HEADS], sums[HEADS];
#pragma unroll
    for (int head = 0; head < HEADS; head++) {
        const bool has_sink = SINKS && split == 0 && team == 0;
        peaks[head] = has_sink ? fmaxf(sinks[first_head + head], NO_SCORE) : NO_SCORE, sums[head] = has_sink;
#pragma unroll
        for (int at = 0; at < COLUMNS; at++) {
            queries[head][at] = first_column + at < SIZE ? q[head * SIZE + first_column + at] * scale : 0.0f;
            outputs[head][at] = 0.0f;
        }
    }

    // Every team makes every pass, since the shuffles need whole warps.
    for (int first_key = 0; first_key < count; first_key += IN_FLIGHT * TEAMS) {
        float key[IN_FLIGHT][COLUMNS], value[IN_FLIGHT][COLUMNS];
#pragma unroll
        for (int ahead = 0; ahead < IN_FLIGHT; ahead++) {
            const long long slot = table[min(first_key + ahead * TEAMS + team, count - 1)];
            load_columns(keys + (slot * key_heads + key_head) * HEAD_STRIDE, first_column, key[ahead]);
            load_columns(values + (slot * key_heads + key_head) * HEAD_STRIDE, first_column, value[ahead]);
        }
#pragma unroll
        for (int head = 0; head < HEADS; head++) {
            float scores[IN_FLIGHT], peak = peaks[head];
#pragma unroll
            for (int ahead = 0; ahead < IN_FLIGHT; ahead++) {
                float score = 0.0f;
#pragma unroll
                for (int at = 0; at < COLUMNS; at++) score += queries[head][at] * key[ahead][at];
                score = reduce_lanes<TEAM>(score, Sum());
                const int index = first_key + ahead * TEAMS + team;
                if (CAPPED) score = softcap * tanhf(score / softcap);
                if (BIASED) {
                    const long long bias_row = (long long)token * bias_heads + (bias_heads > 1 ? first_head + head : 0);
                    score += bias[bias_row * bias_width + split * split_keys + min(index, count - 1)];
                }
                scores[ahead] = index < count ? score : minus_infinity();
                peak = fmaxf(peak, scores[ahead]);
            }
            const float fade = __expf(peaks[head] - peak);
            peaks[head] = peak, sums[head] *= fade;
#pragma unroll
            for (int at = 0; at < COLUMNS; at++) outputs[head][at] *= fade;
#pragma unroll
            for (int ahead = 0; ahead < IN_FLIGHT; ahead++) {
                const float weight = __expf(scores[ahead] - peak);
                sums[head] += weight;
#pragma unroll
                for (int at = 0; at < COLUMNS; at++) outputs[head][at] += weight * value[ahead][at];
            }
        }
    }

#pragma unroll
    for (int head = 0; head < HEADS; head++) {
        if (first_column == 0) team_peaks[team] = peaks[head], team_sums[team] = sums[head];
#pragma unroll
        for (int at = 0; at < COLUMNS; at++) team_outputs[team][first_column + at] = outputs[head][at];
        __syncthreads();
        for (int column = threadIdx.x; column < SIZE; column += THREADS) {
            float peak = NO_SCORE, sum = 0.0f, joined = 0.0f;
            for (int other = 0; other < TEAMS; other++) peak = fmaxf(peak, team_peaks[other]);
            for (int other = 0; other < TEAMS; other++) {
                const float weight = __expf(team_peaks[other] - peak);
                sum += weight * team_sums[other];
                joined += weight * team_outputs[other][column];
            }
            output[head * head_stride + column] = joined;
            if (column == 0) output[head * head_stride + SIZE] = peak, output[head * head_stride + SIZE + 1] = sum;
        }
        __syncthreads();
    }
}
