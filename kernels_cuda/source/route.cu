// Sorts the pairs of a token and an expert into mmq's tiles, in one block. Each tile becomes:
//
//     | its expert, or -1 if the tile is not needed | `capacity` pairs, of which the unused ones are -1 |
//
// The order within an expert varies from run to run, which changes no result. Defined by the launcher: MAX_EXPERTS.
#include "common.cuh"

extern "C" __global__ void route(
    int* output, const int* ids, const int* length, int used, int experts, int tiles, int capacity) {
    __shared__ int places[MAX_EXPERTS];  // first each expert's count of pairs, then its next free place
    const int pairs = *length * used;
    for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) places[expert] = 0;
    for (int at = threadIdx.x; at < tiles * (capacity + 1); at += blockDim.x) output[at] = -1;
    __syncthreads();
    for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) atomicAdd(places + ids[pair], 1);
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int expert = 0, next_tile = 0; expert < experts; expert++) {
            const int count = places[expert];
            places[expert] = next_tile * capacity;
            next_tile += (count + capacity - 1) / capacity;
        }
    }
    __syncthreads();
    for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
        const int place = atomicAdd(places + ids[pair], 1);
        int* tile = output + place / capacity * (capacity + 1);
        if (place % capacity == 0) tile[0] = ids[pair];
        tile[1 + place % capacity] = pair;
    }
}
