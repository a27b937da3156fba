// One block of a weight format, in a thread's registers.
//
// format.cuh is generated for each format. It defines BLOCK_BYTES, SLICES, GROUPS, HAS_CODES, HAS_OFFSET, decode_codes,
// decode_values and sort_cells, and may call look_up.

// Each byte of `indexes`, 0 to 15, picks a byte of the table. A permute picks among 8, so a third one joins two.
__device__ __forceinline__ unsigned look_up(
    unsigned indexes, unsigned first, unsigned second, unsigned third, unsigned fourth) {
    const unsigned nibbles = __byte_perm(indexes | indexes >> 4, 0, 0x4420);
    const unsigned low = __byte_perm(first, second, nibbles & 0x7777);
    const unsigned high = __byte_perm(third, fourth, nibbles & 0x7777);
    return __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
}

#include "format.cuh"

struct Block {
    unsigned words[(BLOCK_BYTES + 3) / 4];
};

// From bytes that lie as in a file, and so are aligned to two at most.
__device__ __forceinline__ Block load_plain_block(const unsigned char* __restrict__ bytes) {
    Block block;
    sort_cells(bytes, block.words);
    return block;
}
