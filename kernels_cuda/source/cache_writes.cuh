// The write of one head to the keys or the values, from a warp of new_heads.cuh.
// Defined by the launcher: the type CACHE, whether that is QUANTIZED, and if so what encode.cuh asks for.
#if QUANTIZED
#include "encode.cuh"
#endif

__device__ __forceinline__ void store_row(void* cache, long long row, const float* columns) {
#if QUANTIZED
#pragma unroll
    for (int at = 0; at < LANE_COLUMNS; at++) {
        encode_block((CACHE*)cache + (row * LANE_COLUMNS + at) * BLOCK_BYTES, columns[at]);
    }
#else
    write_columns((CACHE*)cache + row * SIZE, columns);
#endif
}
