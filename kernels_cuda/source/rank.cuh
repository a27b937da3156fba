// An integer with a float's place in sorted order. NaN is the largest, and the two zeros are one.
__device__ __forceinline__ int rank_of(float value) {
    const int size = magnitude_bits(value);
    return value != value ? 0x7FFFFFFF : value < 0.0f ? -size : size;
}
