// Scores the blocks of each token that has more than it keeps. Grid: tokens, then shares of their blocks.
//
// A team of lanes takes one block at a time, and keeps its key in registers for all heads. Tokens come first in the
// grid, so that those of a prompt find the same keys in L2. Defined by the launcher: SIZE, and the type KEY.
#include "common.cuh"

constexpr int TEAM = 8, QUADS = SIZE / 4, OWN_QUADS = (QUADS + TEAM - 1) / TEAM;

struct __align__(4 * sizeof(KEY)) KeyQuad { KEY at[4]; };

extern "C" __global__ void score_blocks(
    float* output, const float* q, const KEY* keys, const int* table, const int* spans, const int* length, int heads,
    int max_blocks, int block_size, int kept) {
    const long long token = blockIdx.x;
    const int lane = threadIdx.x % TEAM, teams = blockDim.x / TEAM;
    await_earlier_kernels();
    if (token >= *length) return;
    const int blocks = (spans[2 * token + 1] - spans[2 * token]) / block_size;
    if (blocks <= kept) return;
    const int* ends = table + spans[2 * token] + block_size - 1;
    const float4* queries = (const float4*)q + token * heads * QUADS;

    // Every team makes every pass, since the shuffles need whole warps.
    for (int first = blockIdx.y * teams; first < blocks; first += gridDim.y * teams) {
        const int block = first + threadIdx.x / TEAM;
        const KeyQuad* row = (const KeyQuad*)keys + (long long)ends[min(block, blocks - 1) * block_size] * QUADS;
        float4 key[OWN_QUADS];
#pragma unroll
        for (int at = 0; at < OWN_QUADS; at++) {
            const KeyQuad stored = row[min(lane + at * TEAM, QUADS - 1)];
            key[at] = {widen(stored.at[0]), widen(stored.at[1]), widen(stored.at[2]), widen(stored.at[3])};
        }
        float score = 0.0f;
        for (int head = 0; head < heads; head++) {
            float product = 0.0f;
#pragma unroll
            for (int at = 0; at < OWN_QUADS; at++) {
                if (lane + at * TEAM >= QUADS) break;
                const float4 query = queries[head * QUADS + lane + at * TEAM];
                product += query.x * key[at].x + query.y * key[at].y + query.z * key[at].z + query.w * key[at].w;
            }
            score += fmaxf(reduce_lanes<TEAM>(product, Sum()), 0.0f);
        }
        if (lane == 0 && block < blocks) output[token * max_blocks + block] = score;
    }
}
