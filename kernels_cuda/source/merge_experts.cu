// Merges the experts' results from the GPU with those from the CPU. Grid: pairs, then runs of columns.
// A pair is a token with one of its experts. Its place is its row of `misses`, or -1 if its row of `hits` counts.
#include "common.cuh"

extern "C" __global__ void merge_experts(
    float* output, const float* hits, const int* places, const float* misses, const int* length, int used, int width) {
    const long long pair = blockIdx.x;
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    await_earlier_kernels();
    if (pair >= *length * used || column >= width) return;
    const long long place = places[pair];
    output[pair * width + column] = place < 0 ? hits[pair * width + column] : misses[place * width + column];
}
