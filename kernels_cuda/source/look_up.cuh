// Each byte of `indexes`, 0 to 15, picks a byte of the table. A permute picks among 8, so a third one joins two.
__device__ __forceinline__ unsigned look_up(
    unsigned indexes, unsigned first, unsigned second, unsigned third, unsigned fourth) {
    const unsigned nibbles = __byte_perm(indexes | indexes >> 4, 0, 0x4420);
    const unsigned low = __byte_perm(first, second, nibbles & 0x7777);
    const unsigned high = __byte_perm(third, fourth, nibbles & 0x7777);
    return __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
}
