// A format as the type NAME, for a kernel that reads several. "formats.cuh" is this file once for each of them.
namespace printed::NAME {
#include "format.cuh"
}

struct NAME {
    static constexpr int BLOCK_BYTES = printed::NAME::BLOCK_BYTES;
    static constexpr int SLICES = printed::NAME::SLICES, GROUPS = printed::NAME::GROUPS;
    static constexpr bool IS_CODED = HAS_CODES, HAS_OFFSET = printed::NAME::HAS_OFFSET;

    __device__ __forceinline__ static void codes(
        const unsigned* words, int slice, unsigned* codes, float (*factors)[1 + HAS_OFFSET]) {
        printed::NAME::decode_codes(words, slice, codes, factors);
    }

    __device__ __forceinline__ static void values(const unsigned* words, float* values) {
        printed::NAME::decode_values(words, 0, values);
    }
};

#undef HAS_CODES
#undef NAME
