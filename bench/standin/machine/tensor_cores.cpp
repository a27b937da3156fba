// `mma`, `wgmma`, and the loads and stores of their fragments. Sums are plain float32 or int32, added in order of k.
//
// Every fragment is made of 8 x 8 matrices of 16 bits, or as many bytes of another type. Lane 4g + t holds the t-th
// 32-bit word of row g. For A, a fragment's registers go down the 16 rows first, and then along k.
#include "machine.h"

namespace {

constexpr int M = 16;      // the rows that one warp computes
constexpr int PIECE = 16;  // bytes in a row of such a matrix
constexpr int MAX_N = 256;

using Matrix = Lanes<u32>;  // a row of the register file holds the 8 rows of one, in order

template <class Element> using Sum = std::conditional_t<std::is_integral_v<Element>, s32, f32>;
template <class Element> constexpr int PER_WORD = 4 / sizeof(Element);
template <class Element> constexpr int PER_PIECE = PIECE / sizeof(Element);

Party whole(const Warp& warp) { return {s8(warp.index), Party::WHOLE_WARP}; }

// All products are made in float32, where even a sum of 32 products of bytes is exact.
template <class Element> using Rows = std::array<f32, 8 * PER_PIECE<Element>>;

template <class Element> void unpack_rows(const Matrix& matrix, Rows<Element>& rows) {
    const auto* elements = reinterpret_cast<const Element*>(&matrix);
    for (size_t at = 0; at < rows.size(); at++) rows[at] = elements[at];
}

// For each k of one of B's matrices, its 8 columns: the even ones and then the odd ones, as D's registers want them.
template <class Element> void unpack_columns(const Matrix& matrix, Eight<f32>* columns) {
    const auto* pairs = reinterpret_cast<const Eight<u32>*>(&matrix);
    constexpr Eight<u32> LOW = {0, 8, 1, 9, 4, 12, 5, 13}, FIRST = {0, 1, 8, 9, 4, 5, 12, 13};
    Matrix by_word;
    auto* words = reinterpret_cast<Eight<u32>*>(&by_word);
#pragma GCC unroll 4
    for (u32 t = 0; t < 4; t++) {
        const Eight<u32> early = __builtin_shuffle(pairs[0], pairs[1], LOW + (t & 2));
        const Eight<u32> late = __builtin_shuffle(pairs[2], pairs[3], LOW + (t & 2));
        words[t] = __builtin_shuffle(early, late, FIRST + 2 * (t & 1));
    }
#pragma GCC unroll 4
    for (int part = 0; part < PER_WORD<Element>; part++) {
        Lanes<f32> values;
        for (int at = 0; at < LANES; at++) values[at] = from_word<Element>(by_word[at] >> 8 * sizeof(Element) * part);
        for (int t = 0; t < 4; t++) columns[t * PER_WORD<Element> + part] = reinterpret_cast<Eight<f32>*>(&values)[t];
    }
}

// D = A B + C for 8 columns. In C and D, each lane has two neighbouring columns of rows g and g + 8, in four registers.
// Without C, it is zeros.
template <class A, int K>
void multiply(Warp& warp, const Rows<A>* a, const Eight<f32>* b, const Register* c, const Register* d) {
    using Sums = Eight<Sum<A>>;
    constexpr Eight<u32> EVEN_COLUMNS = {0, 1, 2, 3, 8, 9, 10, 11};
    Sums results[4][LANES / 8];
    for (int half = 0; half < 2; half++) {
        Eight<f32> sums[8] = {};
        for (int k = 0; k < K; k++) {
            const f32* column = &a[k / PER_PIECE<A> * 2 + half][k % PER_PIECE<A>];
#pragma GCC unroll 8
            for (int row = 0; row < 8; row++) sums[row] += b[k] * column[row * PER_PIECE<A>];
        }
#pragma GCC unroll 8
        for (u32 at = 0; at < 8; at++) {
            const u32 side = at / 4, pair = at % 4;
            const Eight<f32> two_rows = __builtin_shuffle(sums[2 * pair], sums[2 * pair + 1], EVEN_COLUMNS + 4 * side);
            Sums& result = results[2 * half + side][pair] = __builtin_convertvector(two_rows, Sums);
            if (c) result += reinterpret_cast<const Sums*>(&warp.rows[c[2 * half + side].row])[pair];
        }
    }
    for (int at = 0; at < 4; at++) std::memcpy(&warp.rows[d[at].row], results[at], sizeof(Matrix));
}

template <class A, class B, int K> void mma(Warp& warp, const Instruction& instruction, Mask) {
    constexpr int PIECES = K / PER_PIECE<A>;
    Rows<A> a[2 * PIECES];
    Eight<f32> b[K];
    for (int at = 0; at < 2 * PIECES; at++) unpack_rows<A>(warp.rows[instruction.operands[1][at].row], a[at]);
    for (int at = 0; at < PIECES; at++) {
        unpack_columns<B>(warp.rows[instruction.operands[2][at].row], b + at * PER_PIECE<B>);
    }
    multiply<A, K>(warp, a, b, instruction.operands[3].data(), instruction.operands[0].data());
}

// A tile in shared memory, as a `wgmma` descriptor gives it: swizzled rows of 32 to 128 bytes, in groups of eight.
template <class Element> class Tile {
public:
    static constexpr int K = 2 * PER_PIECE<Element>;

    Tile(Warp& warp, Register descriptor, bool is_transposed) : warp(warp), is_transposed(is_transposed) {
        const u64 bits = warp.read<u64>(descriptor, 0);
        if (!(bits >> 62) || bits >> 49 & 7) throw Fault{UNSUPPORTED, "a tile with no swizzle or with a base offset"};
        start = (bits & 0x3FFF) << 4, leading_step = (bits >> 16 & 0x3FFF) << 4,
        group_step = (bits >> 32 & 0x3FFF) << 4;
        row_bytes = 256 >> (bits >> 62);
    }

    // Eight of A's rows or of B's columns, from the first that is named, for one half of k.
    Matrix read(int first, int half) {
        Matrix matrix;
        auto* lines = reinterpret_cast<Element(*)[K / 2]>(&matrix);
        if (is_transposed) {
            const u32 offset = first * sizeof(Element) / row_bytes * leading_step + first * sizeof(Element) % row_bytes;
            for (int k = half * K / 2; k < (half + 1) * K / 2; k++) {
                const Element* across = piece(offset + k / 8 * group_step + k % 8 * row_bytes);
                for (int line = 0; line < 8; line++) lines[line][k % (K / 2)] = across[line];
            }
        } else {
            for (int line = 0; line < 8; line++) {
                std::memcpy(lines[line], piece(first / 8 * group_step + line * row_bytes + half * PIECE), PIECE);
            }
        }
        return matrix;
    }

private:
    const Element* piece(u32 offset) {
        const u32 plain = start + offset, address = plain ^ (plain >> 7 & (row_bytes / PIECE - 1)) * PIECE;
        const u8* data = warp.block->shared.begin_wgmma_read(address, whole(warp));
        warp.wgmmas.tiles.back().second.push_back(address);
        return reinterpret_cast<const Element*>(data);
    }

    Warp& warp;
    bool is_transposed;
    u32 start, leading_step, group_step, row_bytes;
};

// The operands are D, A, B and whether to add to D. Floats then have two signs, and 16-bit ones whether each tile in
// shared memory is transposed. The result is computed at once, and all that it uses is off limits until its wait.
template <class Element> void wgmma(Warp& warp, const Instruction& instruction, Mask) {
    constexpr int K = Tile<Element>::K;
    const Operand &d = instruction.operands[0], &fragment = instruction.operands[1];
    const auto option = [&](size_t at) {
        return at < instruction.operands.size() ? warp.read<s32>(instruction[at], 0) : 0;
    };
    if (option(4) < 0 || option(5) < 0) throw Fault{UNSUPPORTED, "a negated operand is not supported"};
    RunningWgmmas& running = warp.wgmmas;
    const u32 group = running.committed + 1;
    running.tiles.push_back({group, {}});
    running.read_by.resize(warp.rows.size()), running.written_by.resize(warp.rows.size());
    running.tiles.back().second.reserve(4 * d.size() + 2 * M);

    Rows<Element> a[4];
    const bool is_a_shared = fragment.size() == 1;
    if (is_a_shared) {
        Tile<Element> tile(warp, fragment[0], option(6));
        for (int at = 0; at < 4; at++) unpack_rows<Element>(tile.read(warp.index % 4 * M + at % 2 * 8, at / 2), a[at]);
    } else {
        for (int at = 0; at < 4; at++) unpack_rows<Element>(warp.rows[fragment[at].row], a[at]);
        for (Register part : fragment) running.read_by[part.row] = group;
    }
    Tile<Element> tile(warp, instruction[2], option(6 + is_a_shared));
    for (size_t at = 0; at < d.size(); at += 4) {
        Eight<f32> b[K];
        for (int half = 0; half < 2; half++) unpack_columns<Element>(tile.read(2 * at, half), b + half * K / 2);
        multiply<Element, K>(warp, a, b, option(3) ? &d[at] : nullptr, &d[at]);
    }
    for (Register part : d) running.written_by[part.row] = group;
}

// Lanes 8i to 8i + 7 give the addresses of the rows of the matrix in register i.
template <bool IS_TRANSPOSED, bool STORES> void move_matrices(Warp& warp, const Instruction& instruction, Mask) {
    using Halves = std::array<std::array<u16, 8>, 8>;
    const auto oriented = [](const Halves& matrix) {
        Halves result = matrix;
        for (int at = 0; IS_TRANSPOSED && at < 64; at++) result[at / 8][at % 8] = matrix[at % 8][at / 8];
        return result;
    };
    const Operand& registers = instruction.operands[STORES];
    const Lanes<u64> addresses = warp.addresses(instruction.operands[!STORES]);
    SharedMemory& shared = warp.block->shared;
    for (size_t at = 0; at < registers.size(); at++) {
        Halves matrix = STORES ? oriented(bit_cast<Halves>(warp.rows[registers[at].row])) : Halves{};
        for (int row = 0; row < 8; row++) {
            if (STORES) shared.store(addresses[8 * at + row], &matrix[row], PIECE, whole(warp));
            else std::memcpy(&matrix[row], shared.load(addresses[8 * at + row], PIECE, whole(warp)), PIECE);
        }
        if (!STORES) warp.rows[registers[at].row] = bit_cast<Lanes<u32>>(oriented(matrix));
    }
}

template <class A, class B, int K> void define_mma() {
    const std::string start = "mma.sync.aligned.m16n8k" + std::to_string(K) + ".row.col";
    const std::string types = suffix<Sum<A>>() + suffix<A>() + suffix<B>() + suffix<Sum<A>>();
    define(start + types, 4, mma<A, B, K>, Flow::WHOLE_WARP);
    // Triton always asks for saturation, which a sum of 8-bit products needs 2^16 terms to reach.
    if (std::is_integral_v<A>) define(start + ".satfinite" + types, 4, mma<A, B, K>, Flow::WHOLE_WARP);
}

template <class Element> void define_wgmma(std::initializer_list<int> operand_counts) {
    const std::string rest =
        "k" + std::to_string(Tile<Element>::K) + suffix<Sum<Element>>() + suffix<Element>() + suffix<Element>();
    for (int n = 8; n <= MAX_N; n += 8) {
        for (int count : operand_counts) {
            define(
                "wgmma.mma_async.sync.aligned.m64n" + std::to_string(n) + rest, count, wgmma<Element>,
                Flow::WHOLE_WARP);
        }
    }
}

}  // namespace

void retire_wgmmas(Warp& warp, u32 last_group) {
    RunningWgmmas& running = warp.wgmmas;
    running.retired = std::max(running.retired, last_group);
    for (; !running.tiles.empty() && running.tiles.front().first <= last_group; running.tiles.pop_front()) {
        for (u32 address : running.tiles.front().second) warp.block->shared.end_wgmma_read(address, whole(warp));
    }
}

// A `mov` may rename a running accumulator, since compilers carry values round a loop that way. It stays off limits.
void check_wgmma_registers(Warp& warp, const Instruction& instruction) {
    RunningWgmmas& running = warp.wgmmas;
    u32 renamed = 0;
    for (size_t at = instruction.operands.size(); at-- > 0;) {
        const bool is_result = at == 0 && instruction.has_result;
        for (Register part : instruction.operands[at]) {
            if (is_result && running.read_by[part.row] > running.retired) {
                throw Fault{LAUNCH_FAILED, "a write to a register that wgmma is still reading, with no wait"};
            }
            u32& writer = running.written_by[part.row];
            const bool overwrites = is_result && writer > running.retired && renamed <= running.retired;
            if (instruction.is_move && !overwrites) {
                if (is_result) writer = renamed;
                else renamed = std::max(renamed, writer);
            } else if (writer > running.retired && !(is_result && instruction.is_wgmma)) {
                throw Fault{LAUNCH_FAILED, "a use of a register that wgmma is still writing, with no wait"};
            }
        }
    }
}

void define_tensor_cores() {
    define_mma<f16, f16, 8>(), define_mma<f16, f16, 16>(), define_mma<bf16, bf16, 8>(), define_mma<bf16, bf16, 16>();
    define_mma<tf32, tf32, 4>(), define_mma<tf32, tf32, 8>();
    define_mma<s8, s8, 16>(), define_mma<s8, s8, 32>(), define_mma<u8, s8, 16>(), define_mma<u8, s8, 32>();
    define_wgmma<f16>({7, 8}), define_wgmma<bf16>({7, 8}), define_wgmma<tf32>({6}), define_wgmma<s8>({4});

    const Handler commit = [](Warp& warp, const Instruction&, Mask) { warp.wgmmas.committed++; };
    const Handler wait = [](Warp& warp, const Instruction& instruction, Mask) {
        retire_wgmmas(warp, warp.wgmmas.committed - std::min(warp.wgmmas.committed, warp.read<u32>(instruction[0], 0)));
    };
    define("wgmma.fence.sync.aligned", 0, [](Warp&, const Instruction&, Mask) {}, Flow::WHOLE_WARP);
    define("wgmma.commit_group.sync.aligned", 0, commit, Flow::WHOLE_WARP);
    define("wgmma.wait_group.sync.aligned", 1, wait, Flow::WHOLE_WARP);

    for (const std::string count : {".x1", ".x2", ".x4"}) {
        const std::string middle = "matrix.sync.aligned.m8n8" + count;
        define("ld" + middle + ".shared.b16", 2, move_matrices<false, false>, Flow::WHOLE_WARP);
        define("ld" + middle + ".trans.shared.b16", 2, move_matrices<true, false>, Flow::WHOLE_WARP);
        define("st" + middle + ".shared.b16", 2, move_matrices<false, true>, Flow::WHOLE_WARP);
        define("st" + middle + ".trans.shared.b16", 2, move_matrices<true, true>, Flow::WHOLE_WARP);
    }
}
