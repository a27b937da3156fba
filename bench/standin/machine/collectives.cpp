// Shuffles, votes and reductions among the lanes of a warp. The last operand of each names the lanes that take part.
#include "machine.h"

namespace {

Mask members_of(const Warp& warp, const Instruction& instruction, int lane, Mask active) {
    const Mask members = warp.read<u32>(instruction.operands.back()[0], lane);
    if (!(members >> lane & 1)) throw Fault{LAUNCH_FAILED, "a lane is missing from its own mask"};
    if (members & warp.alive & ~active) throw Fault{LAUNCH_FAILED, "a lane in the mask does not take part"};
    return members & active;
}

enum class Shuffle { UP, DOWN, BUTTERFLY, INDEX };

// The third operand is a distance or a lane. The fourth holds a bound, and above it the bits that name a segment.
template <Shuffle MODE> void shuffle(Warp& warp, const Instruction& instruction, Mask mask) {
    Lanes<u32> results = {};
    Lanes<bool> in_range = {};
    for_each_lane(mask, [&](int lane) {
        const int choice = warp.read<u32>(instruction[2], lane) & 31, packed = warp.read<u32>(instruction[3], lane);
        const int segment_bits = packed >> 8 & 31, first = lane & segment_bits,
                  bound = first | (packed & 31 & ~segment_bits);
        const int wanted = MODE == Shuffle::UP          ? lane - choice
                           : MODE == Shuffle::DOWN      ? lane + choice
                           : MODE == Shuffle::BUTTERFLY ? lane ^ choice
                                                        : first | (choice & ~segment_bits);
        in_range[lane] = MODE == Shuffle::UP ? wanted >= bound : wanted <= bound;
        const int source = in_range[lane] ? wanted : lane;
        if (!(members_of(warp, instruction, lane, mask) >> source & 1)) {
            throw Fault{LAUNCH_FAILED, "a shuffle from a lane that does not take part"};
        }
        results[lane] = warp.read<u32>(instruction[1], source);
    });
    warp.write(instruction[0], results, mask);
    if (instruction.operands[0].size() > 1) warp.write(instruction.operands[0][1], in_range, mask);
}

void define_vote(const std::string& rest, u32 (*verdict)(Mask ayes, Mask members)) {
    const Handler handler = [verdict](Warp& warp, const Instruction& instruction, Mask mask) {
        const Mask ayes = warp.lanes_where(instruction[1].row);
        Lanes<u32> results = {};
        for_each_lane(mask, [&](int lane) {
            const Mask members = members_of(warp, instruction, lane, mask);
            results[lane] = verdict(ayes & members, members);
        });
        warp.write(instruction[0], results, mask);
    };
    define("vote.sync" + rest, 3, handler, Flow::NAMED_LANES);
}

template <class Int> void define_reduction(const std::string& name, Int (*combine)(Int, Int)) {
    const Handler handler = [combine](Warp& warp, const Instruction& instruction, Mask mask) {
        const Lanes<Int> values = warp.read<Int>(instruction[1]);
        Lanes<Int> results = values;
        for_each_lane(mask, [&](int lane) {
            const Mask others = members_of(warp, instruction, lane, mask) & ~(1u << lane);
            for_each_lane(others, [&](int other) { results[lane] = combine(results[lane], values[other]); });
        });
        warp.write(instruction[0], results, mask);
    };
    define("redux.sync" + name + suffix<Int>(), 3, handler, Flow::NAMED_LANES);
}

template <class Int> void define_reductions() {
    define_reduction<Int>(".add", [](Int a, Int b) { return a + b; });
    define_reduction<Int>(".min", [](Int a, Int b) { return std::min(a, b); });
    define_reduction<Int>(".max", [](Int a, Int b) { return std::max(a, b); });
}

}  // namespace

void define_warp_collectives() {
    define("shfl.sync.up.b32", 5, shuffle<Shuffle::UP>, Flow::NAMED_LANES);
    define("shfl.sync.down.b32", 5, shuffle<Shuffle::DOWN>, Flow::NAMED_LANES);
    define("shfl.sync.bfly.b32", 5, shuffle<Shuffle::BUTTERFLY>, Flow::NAMED_LANES);
    define("shfl.sync.idx.b32", 5, shuffle<Shuffle::INDEX>, Flow::NAMED_LANES);
    define_vote(".ballot.b32", [](Mask ayes, Mask) { return ayes; });
    define_vote(".any.pred", [](Mask ayes, Mask) -> u32 { return ayes != 0; });
    define_vote(".all.pred", [](Mask ayes, Mask members) -> u32 { return ayes == members; });
    define_reductions<s32>(), define_reductions<u32>();
    const Handler synchronize = [](Warp& warp, const Instruction& instruction, Mask mask) {
        if (members_of(warp, instruction, __builtin_ctz(mask), mask) != warp.alive) {
            throw Fault{UNSUPPORTED, "a barrier among only some lanes is not supported"};
        }
        warp.block->shared.synchronize_warp(warp.index);
    };
    define("bar.warp.sync", 1, synchronize, Flow::NAMED_LANES);
}
