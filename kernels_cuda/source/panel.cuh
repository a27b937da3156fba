// A run of one token's activations in shared memory, in the forms that mat-vec multiplies: as records for a format with
// codes, and as they are for a float format.
constexpr int SLICE = 32;

// 32 activations, quantized for dp4a. The sums are of the rounded values, so that a format's offset cancels exactly
// what it added to the codes.
struct __align__(16) Record {
    int codes[SLICE / 4];
    float scale, sum, half_sums[2];
};

// Eight neighbouring values, which are a thread's share of a slice.
struct __align__(16) Run {
    float values[8];
};

// Zeros past the row's end. A RAGGED row ends anywhere, and so the next one is not aligned.
__device__ __forceinline__ Run load_run(const float* __restrict__ row, int first, int columns) {
    Run run = {};
    if constexpr (RAGGED) {
#pragma unroll
        for (int at = 0; at < 8; at++) run.values[at] = first + at < columns ? row[first + at] : 0.0f;
    } else if (first < columns) {
        run = *(const Run*)(row + first);
    }
    return run;
}

// Four neighbouring lanes make a record. The whole warp must call this, and `is_wanted` says which lanes write.
__device__ __forceinline__ void quantize(const Run& run, Record* record, bool is_wanted) {
    int largest = 0;
#pragma unroll
    for (int at = 0; at < 8; at++) largest = max(largest, magnitude_bits(run.values[at]));
    const float scale = __uint_as_float(reduce_lanes<4>(largest, Largest())) * (1.0f / 127.0f);
    const float inverse = scale > 1e-37f ? __fdividef(1.0f, scale) : 0.0f;

    // Added to this, a value is rounded to an integer in the low bits. Converting it would take a slow instruction.
    constexpr float ROUNDER = 3 << 22;
    const auto code = [&](int at) { return __float_as_uint(fmaf(run.values[at], inverse, ROUNDER)); };
    const auto two_codes = [&](int at) { return __byte_perm(code(at), code(at + 1), 0x40); };
    const auto four_codes = [&](int at) { return (int)__byte_perm(two_codes(at), two_codes(at + 2), 0x5410); };
    const int2 codes = {four_codes(0), four_codes(4)};
    const int half_sum = reduce_lanes<2>(__dp4a(codes.x, 0x01010101, __dp4a(codes.y, 0x01010101, 0)), Sum());
    const int other_half_sum = __shfl_xor_sync(ALL_LANES, half_sum, 2);
    if (!is_wanted) return;
    ((int2*)record->codes)[threadIdx.x % 4] = codes;
    if (threadIdx.x % 4 == 0) {
        const int sum = half_sum + other_half_sum;
        *(float4*)&record->scale = {scale, sum * scale, half_sum * scale, other_half_sum * scale};
    }
}

template <bool HAS_RECORDS, bool HAS_FLOATS> struct Panel {
    Record records[HAS_RECORDS ? PANEL_COLUMNS / SLICE : 1];
    Run runs[HAS_FLOATS ? PANEL_COLUMNS / 8 : 1];

    // With `x` times `weight`, or with `x` alone if that is null. Gives this thread's share of the squares of `x`.
    __device__ __forceinline__ float fill(const float* __restrict__ x, const float* __restrict__ weight, int columns) {
        constexpr int AHEAD = 4;  // runs are loaded before any is used, since each trip to L2 is on the critical path
        float squares = 0.0f;
        for (int start = 0; start < columns; start += 8 * THREADS * AHEAD) {
            const auto first_of = [&](int ahead) { return start + 8 * (ahead * THREADS + (int)threadIdx.x); };
            Run loaded[AHEAD], weights[AHEAD];
#pragma unroll
            for (int ahead = 0; ahead < AHEAD; ahead++) {
                loaded[ahead] = load_run(x, first_of(ahead), columns);
                weights[ahead] = load_run(weight, first_of(ahead), weight ? columns : 0);
            }
#pragma unroll
            for (int ahead = 0; ahead < AHEAD; ahead++) {
                const int first = first_of(ahead);
                if (first / (8 * WARP) * (8 * WARP) >= columns) break;  // a whole warp leaves, or none of it
                Run& run = loaded[ahead];
                if (weight) {
#pragma unroll
                    for (int at = 0; at < 8; at++) {
                        squares += run.values[at] * run.values[at];
                        run.values[at] *= weights[ahead].values[at];
                    }
                }
                if (HAS_RECORDS) quantize(run, records + first / SLICE, first < columns);
                if (HAS_FLOATS) runs[first / 8] = run;
            }
        }
        return squares;
    }
};
