// Float32 activations to records, one warp to a slice. Grid: rows, `inner` to a token, then runs of columns.
#include "common.cuh"
#include "record.cuh"

extern "C" __global__ void quantize(unsigned char* output, const float* x, const int* length, int inner, int columns) {
    const int token = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x, lane = threadIdx.x % WARP;
    if (token >= *length * inner || column >= columns) return;  // whole warps leave, since a row is whole slices
    const long long at = (long long)token * columns + column;
    const float scale = __uint_as_float(reduce_lanes<WARP>(magnitude_bits(x[at]), Largest())) / 127.0f;
    const int code = scale > 1e-37f ? __float2int_rn(x[at] / scale) : 0;
    const float half_sum = reduce_lanes<WARP / 2>((float)code, Sum());
    const float other_half_sum = __shfl_xor_sync(ALL_LANES, half_sum, WARP / 2);

    Record* record = (Record*)output + at / SLICE;
    ((signed char*)record->codes)[lane] = code;
    if (lane == 0) {
        record->scale = scale;
        record->half_sums[0] = half_sum * scale;
        record->half_sums[1] = other_half_sum * scale;
        record->sum = (half_sum + other_half_sum) * scale;
    }
}
