// The orthonormal Walsh-Hadamard transform of `x * signs`. One block of threads takes one block of values.
//
// Defined by the launcher: the BLOCK_SIZE, which is a power of two and a multiple of the number of THREADS.
#include "common.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) hadamard(
    float* output, const float* x, const float* signs, const int* length, int inner, int width) {
    __shared__ float values[BLOCK_SIZE];
    const long long start = (long long)blockIdx.x * BLOCK_SIZE;
    await_earlier_kernels();
    if (start >= (long long)*length * inner * width) return;
    signs += blockIdx.x % (width / BLOCK_SIZE) * BLOCK_SIZE;

#pragma unroll
    for (int first = 0; first < BLOCK_SIZE; first += THREADS) {
        const int at = first + threadIdx.x;
        float value = x[start + at] * signs[at];
#pragma unroll
        for (int distance = 1; distance < WARP; distance *= 2) {
            value = __shfl_xor_sync(ALL_LANES, value, distance) + (at & distance ? -value : value);
        }
        values[at] = value;
    }
    __syncthreads();
#pragma unroll
    for (int distance = WARP; distance < BLOCK_SIZE; distance *= 2) {
        for (int pair = threadIdx.x; pair < BLOCK_SIZE / 2; pair += THREADS) {
            const int at = pair + (pair & -distance);
            const float low = values[at], high = values[at + distance];
            values[at] = low + high, values[at + distance] = low - high;
        }
        __syncthreads();
    }
    for (int at = threadIdx.x; at < BLOCK_SIZE; at += THREADS) output[start + at] = values[at] * rsqrtf(BLOCK_SIZE);
}
