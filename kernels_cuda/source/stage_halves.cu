// Float32 activations to what mmq reads. One block to a row, `inner` to a token, whose `stride` halves become:
//
//     | `padded` halves, in the order in which mmq decodes weights | one float32 scale | unused |
//
// The scale is the power of two that brings the largest magnitude just under 2**15, so nothing can overflow.
// mmq takes one slice from each of four blocks at a time, and alternates between them two values at a time.
#include "common.cuh"

extern "C" __global__ void stage_halves(
    Half* output, const float* x, const int* length, int inner, int columns, int padded, int stride, int slices) {
    __shared__ int partial[WARP];
    const int token = blockIdx.x;
    if (token >= *length * inner) return;
    x += (long long)token * columns;
    output += (long long)token * stride;

    int largest = 0;
    for (int column = threadIdx.x; column < columns; column += blockDim.x) {
        largest = max(largest, magnitude_bits(x[column]));
    }
    const int exponent = max(reduce_block(largest, Largest(), 0, partial) >> 23, 15) - 127 - 14;
    const float inverse = __uint_as_float((127 - exponent) << 23);
    if (threadIdx.x == 0) *(float*)(output + padded) = __uint_as_float((127 + exponent) << 23);

    for (int at = threadIdx.x; at < padded; at += blockDim.x) {
        const int step = at / 128, block = step / slices * 4 + at % 8 / 2, value = at % 128 / 8 * 2 + at % 2;
        const int column = (block * slices + step % slices) * 32 + value;
        narrow(output[at], column < columns ? x[column] * inverse : 0.0f);
    }
}
