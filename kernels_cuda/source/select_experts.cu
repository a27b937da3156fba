// Chooses a token's experts: those with the largest keys, among the groups with the largest keys. One warp to a token,
// with its keys in registers, so that a pass for the next best expert needs no barrier.
// Defined by the launcher: EACH, the experts of one lane.
#include "common.cuh"
#include "functions.cuh"
#include "rank.cuh"

constexpr int LOWEST = -0x7FFFFFFF;

// Return whether the group that this lane scores is among the best.
__device__ __forceinline__ int is_best_group(const float* keys, int size, int groups, int used_groups, bool sums_two) {
    const int group = threadIdx.x;
    float best = minus_infinity(), second = best;
    // Each lane starts at another place in its group, and so in another bank.
    for (int count = 0, at = group % size; group < groups && count < size; count++, at = at + 1 < size ? at + 1 : 0) {
        const float key = keys[group * size + at];
        second = fmaxf(second, key < best ? key : best), best = fmaxf(best, key);
    }
    const int rank = rank_of(sums_two ? best + second : best);
    int better = 0;
    for (int other = 0; other < groups; other++) {
        const int other_rank = __shfl_sync(ALL_LANES, rank, other);
        better += other_rank > rank || (other_rank == rank && other < group);
    }
    return better < used_groups;
}

extern "C" __global__ void select_experts(
    int* output, const float* scores, const float* bias, int is_biased, const int* length, int experts, int used,
    int is_sigmoid, int groups, int used_groups) {
    __shared__ float keys[EACH * WARP];
    const long long token = blockIdx.x;
    const int lane = threadIdx.x, size = experts / groups;
    await_earlier_kernels();
    if (token >= *length) return;

    int ranks[EACH];
#pragma unroll
    for (int at = 0; at < EACH; at++) {
        const int expert = min(at * WARP + lane, experts - 1);
        const float score = scores[token * experts + expert];
        const float key = (is_sigmoid ? op::logistic(score) : score) + (is_biased ? bias[expert] : 0.0f);
        keys[at * WARP + lane] = key, ranks[at] = at * WARP + lane < experts ? rank_of(key) : LOWEST;
    }
    if (used_groups < groups) {
        __syncwarp();
        const int is_best = is_best_group(keys, size, groups, used_groups, is_biased);
#pragma unroll
        for (int at = 0; at < EACH; at++) {
            if (!__shfl_sync(ALL_LANES, is_best, min((at * WARP + lane) / size, groups - 1))) ranks[at] = LOWEST;
        }
    }
    for (int found = 0; found < used; found++) {
        int own_rank = LOWEST, own_expert = 0;
#pragma unroll
        for (int at = 0; at < EACH; at++) {
            if (ranks[at] > own_rank) own_rank = ranks[at], own_expert = at * WARP + lane;
        }
        const int rank = reduce_lanes<WARP>(own_rank, Largest());
        const int expert = -reduce_lanes<WARP>(own_rank == rank ? -own_expert : LOWEST, Largest());
#pragma unroll
        for (int at = 0; at < EACH; at++) ranks[at] = at * WARP + lane == expert ? LOWEST : ranks[at];
        if (lane == 0) output[token * used + found] = expert;
    }
}
