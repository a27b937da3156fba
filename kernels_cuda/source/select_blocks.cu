// Writes the slots of each token's best blocks in order, and then those after its last whole block. Grid: tokens.
//
// No score is negative, so their bits are in the same order as they are. A radix select finds the lowest score that is
// kept, a byte at a time. Each thread then takes a stretch of the blocks, and learns from a scan where its own go.
#include "common.cuh"

constexpr int THREADS = 256;  // one for each value of a byte

// The sum over the threads before this one. `partial` is shared memory for a value of each warp.
__device__ __forceinline__ int sum_before(int value, int* partial) {
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    int sum = value;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int earlier = __shfl_sync(ALL_LANES, sum, max(lane - distance, 0));
        sum += lane >= distance ? earlier : 0;
    }
    if (lane == WARP - 1) partial[warp] = sum;
    __syncthreads();
    for (int other = 0; other < warp; other++) sum += partial[other];
    __syncthreads();
    return sum - value;
}

extern "C" __global__ void __launch_bounds__(THREADS) select_blocks(
    int* output, const float* scores, const int* table, const int* spans, const int* length, int max_blocks, int width,
    int block_size, int kept) {
    __shared__ int counts[THREADS];
    __shared__ int partial[THREADS / WARP];
    __shared__ int2 found;
    const long long token = blockIdx.x;
    const int thread = threadIdx.x;
    await_earlier_kernels();
    if (token >= *length) return;
    const int keys = spans[2 * token + 1] - spans[2 * token], blocks = keys / block_size;
    output += token * width, scores += token * max_blocks, table += spans[2 * token];
    if (blocks <= kept) {
        for (int index = thread; index < keys; index += THREADS) output[index] = table[index];
        return;
    }

    int lowest = 0, ties = kept;  // its bytes so far, and how many blocks that start with those are kept
    for (int shift = 24; shift >= 0; shift -= 8) {
        counts[thread] = 0;
        __syncthreads();
        for (int block = thread; block < blocks; block += THREADS) {
            const int bytes = magnitude_bits(scores[block]) >> shift;
            if (bytes >> 8 == lowest) atomicAdd(counts + (bytes & 255), 1);
        }
        __syncthreads();
        const int byte = 255 - thread, count = counts[byte], above = sum_before(count, partial);
        if (above < ties && ties <= above + count) found = {lowest << 8 | byte, ties - above};
        __syncthreads();
        lowest = found.x, ties = found.y;
    }

    const int stretch = (blocks + THREADS - 1) / THREADS, first = thread * stretch, stop = min(blocks, first + stretch);
    int better = 0, equal = 0;
    for (int block = first; block < stop; block++) {
        better += magnitude_bits(scores[block]) > lowest, equal += magnitude_bits(scores[block]) == lowest;
    }
    equal = sum_before(equal, partial);
    int place = sum_before(better, partial) + min(equal, ties);
    for (int block = first; block < stop; block++) {
        const int bits = magnitude_bits(scores[block]);
        if (bits < lowest || (bits == lowest && equal++ >= ties)) continue;
        for (int at = 0; at < block_size; at++) output[place * block_size + at] = table[block * block_size + at];
        place++;
    }
    for (int at = thread; at < keys % block_size; at += THREADS) {
        output[kept * block_size + at] = table[blocks * block_size + at];
    }
}
