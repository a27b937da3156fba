// A repacked matrix times a few tokens. Grid: pairs, then tiles, so that tokens meet a tile while it is in L2.
// A pair is a token with one of the `used` experts that `ids` names, or with the one matrix if `used` is zero. It has
// a row of the output, and `sharing` pairs have the same row of `x`.
// A block's threads are the tile's 16 rows, times STRIPES interleaved shares of the row's blocks.
//
// `x` is records for a format with codes, and float32 rows for a float format. `residual` has `period` rows (none,
// one, or one for each token), and may be `output`. Defined by the launcher: THREADS, and whether rows are RAGGED.
#include "common.cuh"
#include "record.cuh"
#include "tiles.cuh"

constexpr int STRIPES = THREADS / TILE_ROWS;
// Memory is kept busy by what is in flight, so small blocks are loaded several at a time before any is used.
constexpr int IN_FLIGHT = BLOCK_BYTES < 32 ? 4 : BLOCK_BYTES < 80 ? 2 : 1;

#if HAS_CODES
__device__ __forceinline__ float block_product(const Block& block, const void* __restrict__ x, int index, int columns) {
    const Record* records = (const Record*)x + index * SLICES;
    float total = 0.0f;
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++) {
        const Record record = records[slice];
        unsigned codes[8];
        float factors[GROUPS][1 + HAS_OFFSET];
        decode_codes(block.words, slice, codes, factors);
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            int dot = 0;
#pragma unroll
            for (int word = group * 8 / GROUPS; word < (group + 1) * 8 / GROUPS; word++) {
                dot = __dp4a((int)codes[word], record.codes[word], dot);
            }
            total += dot * (factors[group][0] * record.scale);
            if (HAS_OFFSET) total += factors[group][HAS_OFFSET] * (GROUPS == 1 ? record.sum : record.half_sums[group]);
        }
    }
    return total;
}
#else
__device__ __forceinline__ float block_product(const Block& block, const void* __restrict__ x, int index, int columns) {
    const float* activations = (const float*)x + index * SLICE;
    float values[SLICE], total = 0.0f;
    decode_values(block.words, 0, values);
#pragma unroll
    for (int at = 0; at < SLICE; at += RAGGED ? 1 : 4) {
        if constexpr (RAGGED) {
            if (index * SLICE + at < columns) total += values[at] * activations[at];
        } else {
            const float4 four = *(const float4*)(activations + at);
            total += values[at] * four.x + values[at + 1] * four.y + values[at + 2] * four.z + values[at + 3] * four.w;
        }
    }
    return total;
}
#endif

// Asking for just two resident blocks lets the compiler spend registers on early loads, which it otherwise puts off.
extern "C" __global__ void __launch_bounds__(THREADS, 2) mat_vec(
    float* output, const float* residual, int period, const unsigned char* __restrict__ matrix,
    const unsigned char* __restrict__ x, const int* length, int rows, int columns, int blocks, const int* ids,
    int used, int sharing) {
    __shared__ float partial[THREADS];
    const int pair = blockIdx.x, row = threadIdx.x % TILE_ROWS, stripe = threadIdx.x / TILE_ROWS;
    if (pair >= *length * max(used, 1)) return;
    matrix += ((used ? ids[pair] * gridDim.y : 0) + blockIdx.y) * (long long)blocks * (TILE_ROWS * BLOCK_BYTES);
    x += (long long)(used ? pair / sharing : pair) * (HAS_CODES ? columns / SLICE * sizeof(Record) : 4 * columns);

    float total = 0.0f;
    for (int first = stripe; first < blocks; first += IN_FLIGHT * STRIPES) {
        // Past the row's end the last block stands in and counts for nothing, which keeps branches from parting the loads.
        Block loaded[IN_FLIGHT];
#pragma unroll
        for (int ahead = 0; ahead < IN_FLIGHT; ahead++) {
            loaded[ahead] = load_block(matrix, 0, row, min(first + ahead * STRIPES, blocks - 1), blocks);
        }
#pragma unroll
        for (int ahead = 0; ahead < IN_FLIGHT; ahead++) {
            const int index = first + ahead * STRIPES;
            const float product = block_product(loaded[ahead], x, min(index, blocks - 1), columns);
            total = fmaf(product, index < blocks ? 1.0f : 0.0f, total);
        }
    }
    partial[threadIdx.x] = total;
    __syncthreads();

    const int output_row = blockIdx.y * TILE_ROWS + threadIdx.x;
    if (threadIdx.x >= TILE_ROWS || output_row >= rows) return;
#pragma unroll
    for (int other = 1; other < STRIPES; other++) total += partial[other * TILE_ROWS + threadIdx.x];
    if (period) total += residual[(long long)min(pair, period - 1) * rows + output_row];
    output[(long long)pair * rows + output_row] = total;
}
