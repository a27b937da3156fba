// The gated delta rule. Defined by the launcher: SIZE.
#include "common.cuh"
#include "state_tile.cuh"

struct Inputs {
    Rows q, k;
    Columns v;
    float decay, rate;
};

extern "C" __global__ void __launch_bounds__(THREADS) gated_delta_net(
    float* __restrict__ output, float* states, const int* runs, const int* __restrict__ saves, const int* run_count,
    int heads, const float* __restrict__ q, const float* __restrict__ k, const float* __restrict__ v,
    const float* __restrict__ decay, const float* __restrict__ rate, int kv_heads) {
    const Share own = {heads, SIZE};
    const auto fetch = [&](long long token) -> Inputs {
        const long long key_head = token * kv_heads + own.head() % kv_heads, head = token * heads + own.head();
        return {own.rows_of(q, key_head), own.rows_of(k, key_head), own.columns_of(v, token), decay[head], rate[head]};
    };
    // The query meets the old state while the key does, so a token waits for one round of shuffles and not two.
    const auto advance = [](Columns* state, const Inputs& token) {
        Columns recalled = {}, answer = {}, change;
        float overlap = 0.0f;
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            overlap += token.q.at[row] * token.k.at[row];
#pragma unroll
            for (int at = 0; at < 4; at++) {
                recalled.at[at] += token.k.at[row] * state[row].at[at];
                answer.at[at] += token.q.at[row] * state[row].at[at];
            }
        }
        const float fade = expf(token.decay);
#pragma unroll
        for (int at = 0; at < 4; at++) {
            change.at[at] = token.rate * (token.v.at[at] - fade * over_groups(recalled.at[at]));
#pragma unroll
            for (int row = 0; row < ROWS; row++) {
                state[row].at[at] = state[row].at[at] * fade + token.k.at[row] * change.at[at];
            }
        }
        return (fade * own_sum(answer) + over_groups(overlap) * own_of(change)) * rsqrtf(SIZE);
    };
    walk<2>(own, output, states, runs, saves, *run_count, fetch, advance);
}
