// Mamba-2's scan, a token at a time. A row of `xbc` has x for each head, then b and then c for each group of heads.
//
// Sums of two products say which is fused, so that a token's result does not depend on its place in an unrolled loop.
#include "common.cuh"
#include "state_tile.cuh"

struct Inputs {
    Rows b, c;
    Columns x;
    float step;
};

extern "C" __global__ void __launch_bounds__(THREADS) ssd_scan(
    float* __restrict__ output, float* states, const int* runs, const int* saves, const int* run_count, int heads,
    int head_size, int groups, const float* xbc, const float* steps, const float* a, const float* d) {
    await_earlier_kernels();
    const Share own = {heads, head_size};
    const int head = own.head(), channels = heads * head_size, group = head / (heads / groups);
    const float rate = a[head], skip = d[head];
    const auto fetch = [&](long long token) -> Inputs {
        const float* row = xbc + token * (channels + 2 * groups * SIZE);
        const Rows b = own.rows_of(row + channels, group), c = own.rows_of(row + channels, groups + group);
        return {b, c, own.columns_of(row, 0), steps[token * heads + head]};
    };
    const auto advance = [&](Columns* state, const Inputs& token) {
        const float fade = expf(token.step * rate);
        Columns answer = {};
#pragma unroll
        for (int at = 0; at < 4; at++) {
            const float gain = token.step * token.x.at[at];
#pragma unroll
            for (int row = 0; row < ROWS; row++) {
                state[row].at[at] = fmaf(token.b.at[row], gain, state[row].at[at] * fade);
                answer.at[at] = fmaf(token.c.at[row], state[row].at[at], answer.at[at]);
            }
        }
        return fmaf(skip, own_of(token.x), own_sum(answer));
    };
    walk<ROWS <= 4 ? 4 : 2>(own, output, states, runs, saves, *run_count, fetch, advance);
}
