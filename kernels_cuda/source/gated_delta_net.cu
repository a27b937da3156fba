// The gated delta rule, a token at a time.
//
// If the launcher defines NORMED, a block has a whole head, and also applies the RMS norm and the SwiGLU that follow.
// Sums of two products say which is fused, so that a token's result does not depend on its place in an unrolled loop.
#include "common.cuh"
#include "functions.cuh"
#include "state_tile.cuh"

struct Inputs {
    Rows q, k;
    Columns v;
    float decay, rate;
};

extern "C" __global__ void __launch_bounds__(THREADS) gated_delta_net(
    float* output, float* states, const int* runs, const int* saves, const int* run_count, int heads, const float* q,
    const float* k, const float* v, const float* decay, const float* rate, int kv_heads, int group, int longest,
    const float* norm_weight, const float* gate, float epsilon) {
    if (NORMED && threadIdx.x < SIZE) prefetch_to_l2(norm_weight + threadIdx.x);
    await_earlier_kernels();
    const Share own = {heads, SIZE};
    const int kv_head = own.head() / group % kv_heads;
    const auto fetch = [&](long long token) -> Inputs {
        const long long key_head = token * kv_heads + kv_head, head = token * heads + own.head();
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
            change.at[at] = token.rate * fmaf(-fade, over_groups(recalled.at[at]), token.v.at[at]);
#pragma unroll
            for (int row = 0; row < ROWS; row++) {
                state[row].at[at] = fmaf(token.k.at[row], change.at[at], state[row].at[at] * fade);
            }
        }
        return fmaf(fade, own_sum(answer), over_groups(overlap) * own_of(change)) * rsqrtf(SIZE);
    };
    // The warps share out the run's tokens only at its end, so that no token waits at a barrier.
    const auto normalize = [&](int first, int stop) {
        if constexpr (NORMED) {
            constexpr int SHARE = NORMED ? SIZE / WARP : 1;  // this is compiled for smaller heads too
            const int lane = threadIdx.x % WARP;
            __syncthreads();
#pragma unroll 1
            for (long long token = first + threadIdx.x / WARP; token < stop; token += THREADS / WARP) {
                const long long start = (token * heads + own.head()) * SIZE + lane;
                float results[SHARE], factors[SHARE], squares = 0.0f;
#pragma unroll
                for (int at = 0; at < SHARE; at++) {
                    results[at] = output[start + at * WARP], squares += results[at] * results[at];
                    factors[at] = op::swiglu(gate[start + at * WARP], norm_weight[lane + at * WARP]);
                }
                const float scale = rsqrtf(reduce_lanes<WARP>(squares, Sum()) / SIZE + epsilon);
#pragma unroll
                for (int at = 0; at < SHARE; at++) output[start + at * WARP] = results[at] * scale * factors[at];
            }
        }
    };
    walk<2>(own, output, states, runs, saves, *run_count, fetch, advance, normalize, longest);
}
