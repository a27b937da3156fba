// The loads by which a team of cache_teams.cuh reads the keys or the values, whose type is CACHE, QUANTIZED or not.
//
// The block may have just written some of the rows, so no load takes the read-only path.
#if QUANTIZED
#include "blocks.cuh"
constexpr int ROW_ELEMENTS = SIZE / 32 * BLOCK_BYTES;
#else
constexpr int ROW_ELEMENTS = SIZE;
#endif

// One KV head's rows, which lie `stride` elements apart.
struct CacheHead {
    const CACHE* start;
    unsigned stride;

    __device__ CacheHead(const CACHE* cache, int head, int heads)
        : start(cache + head * ROW_ELEMENTS), stride(heads * ROW_ELEMENTS) {}

    __device__ const CACHE* row(unsigned slot) const { return start + (unsigned long long)slot * stride; }

    // Each lane of a squad asks for its own part of the row.
    __device__ void prefetch(unsigned slot) const {
        prefetch_to_l2(row(slot) + threadIdx.x % SQUAD * (ROW_ELEMENTS / SQUAD));
    }
};

// A lane past the head's end reads the last columns again. Its queries are zero, and its outputs are dropped.
#if QUANTIZED
// A lane loads and decodes one whole block of its squad's row, and trades parts of it with the other squads.
__device__ __forceinline__ int first_column() { return threadIdx.x % SQUAD * 32 + own_squad() * COLUMNS; }

// A block is aligned to two bytes at most, so the aligned quads around it are loaded, and shifted into place.
struct LooseBlock {
    static constexpr int WORDS = (BLOCK_BYTES + 3) / 4, ALIGNMENT = BLOCK_BYTES & -BLOCK_BYTES;
    static constexpr int QUADS = (BLOCK_BYTES + 16 - ALIGNMENT + 15) / 16;
    unsigned words[WORDS + 8] = {};
    int shift;

    __device__ __forceinline__ void load(const unsigned char* bytes) {
        shift = (unsigned long long)bytes % 16;
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
            const uint4 loaded = load_quad_around(bytes + min(16 * quad, BLOCK_BYTES - 1));
            unsigned* four = words + 4 * quad;
            four[0] = loaded.x, four[1] = loaded.y, four[2] = loaded.z, four[3] = loaded.w;
        }
    }

    __device__ __forceinline__ Block sorted() {
#pragma unroll
        for (int step = 8; step >= max(ALIGNMENT, 4); step /= 2) {
#pragma unroll
            for (int at = 0; at < WORDS + 1; at++) words[at] = shift & step ? words[at + step / 4] : words[at];
        }
        unsigned short shorts[2 * WORDS];
#pragma unroll
        for (int at = 0; at < WORDS; at++) {
            const bool is_odd = ALIGNMENT == 2 && shift & 2;
            const unsigned word = __byte_perm(words[at], words[at + 1], is_odd ? 0x5432 : 0x3210);
            shorts[2 * at] = word, shorts[2 * at + 1] = word >> 16;
        }
        return load_plain_block((const unsigned char*)shorts);
    }
};

struct CacheRows {
    static constexpr int WORDS = COLUMNS / 4;
    LooseBlock block;
    unsigned codes[KEYS * WORDS];
    float factors[1][1 + HAS_OFFSET];

    __device__ __forceinline__ void load(const CacheHead& head, int slot) {
        block.load(head.row(slot) + min((int)threadIdx.x % SQUAD, SIZE / 32 - 1) * BLOCK_BYTES);
    }

    // Waits for the loads. Afterwards part `other` of the codes is the one that the squad `other` wants.
    __device__ __forceinline__ void unpack() {
        decode_codes(block.sorted().words, 0, codes, factors);
#pragma unroll
        for (int distance = 1; distance < KEYS; distance *= 2) {
#pragma unroll
            for (int low = 0; low < KEYS * WORDS; low++) {
                if (low & distance * WORDS) continue;
                const unsigned first = codes[low], second = codes[low + distance * WORDS];
                const bool swaps = own_squad() & distance;
                codes[low] = swaps ? second : first, codes[low + distance * WORDS] = swaps ? first : second;
            }
        }
    }

    __device__ __forceinline__ void widened(int other, float* columns) const {
        const float scale = from_squad(other, factors[0][0]);
        const float offset = HAS_OFFSET ? from_squad(other, factors[0][HAS_OFFSET]) : 0.0f;
#pragma unroll
        for (int word = 0; word < WORDS; word++) {
            const unsigned four = from_squad(other, codes[other * WORDS + word]) ^ 0x80808080;
#pragma unroll
            for (int at = 0; at < 4; at++) {
                // Placed in the low bits of 2**23, a byte is already a float. Converting it is a slow instruction.
                const float code = __uint_as_float(__byte_perm(four, 0x4B000000, 0x7440 + at)) - ((1 << 23) + 128);
                columns[4 * word + at] = fmaf(scale, code, offset);
            }
        }
    }
};
#else
// A lane loads its own columns of every row.
__device__ __forceinline__ int first_column() { return threadIdx.x % TEAM * COLUMNS; }

struct CacheRows {
    struct __align__(16) Columns { CACHE values[COLUMNS]; } loaded[KEYS];

    __device__ __forceinline__ void load(const CacheHead& head, int slot) {
#pragma unroll
        for (int other = 0; other < KEYS; other++) {
            const CACHE* row = head.row(from_squad(other, slot));
            if constexpr (SIZE % COLUMNS == 0) {
#pragma unroll
                for (int quad = 0; quad < sizeof(Columns) / 16; quad++) {
                    const uint4* quads = (const uint4*)(row + min(first_column(), SIZE - COLUMNS));
                    ((uint4*)loaded[other].values)[quad] = quads[quad];
                }
            } else {
#pragma unroll
                for (int at = 0; at < COLUMNS; at++) loaded[other].values[at] = row[min(first_column() + at, SIZE - 1)];
            }
        }
    }

    __device__ __forceinline__ void unpack() {}

    __device__ __forceinline__ void widened(int other, float* columns) const {
#pragma unroll
        for (int at = 0; at < COLUMNS; at++) columns[at] = widen(loaded[other].values[at]);
    }
};
#endif
