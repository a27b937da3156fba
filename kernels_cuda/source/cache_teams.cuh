// The teams of neighbouring lanes that read KEYS rows of the KV cache. Each lane ends up with the same COLUMNS columns
// of every row.
//
// The team is KEYS squads of SQUAD lanes, and each squad knows where one of the rows lies. A lane counts the rows from
// its own squad's: its row `other` is that of the lane `other * SQUAD` away by exclusive or. So every exchange is a
// butterfly shuffle, and no array has an index that is known only at run time.
constexpr int COLUMNS = SIZE <= 256 ? 8 : 16;
constexpr int TEAM = SIZE <= 32 ? 4 : SIZE <= 64 ? 8 : SIZE <= 128 ? 16 : 32;
constexpr int KEYS = 32 / COLUMNS, SQUAD = TEAM / KEYS;

__device__ __forceinline__ int own_squad() { return threadIdx.x % TEAM / SQUAD; }

template <class Value> __device__ __forceinline__ Value from_squad(int other, Value value) {
    return other ? __shfl_xor_sync(ALL_LANES, value, other * SQUAD) : value;
}
