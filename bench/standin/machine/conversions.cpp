// `mov` and `cvt`.
#include <limits>

#include "machine.h"

namespace {

// Either operand may be a vector, whose registers are the parts of the other, lowest first.
template <class Word> void move(Warp& warp, const Instruction& instruction, Mask mask) {
    const Operand &targets = instruction.operands[0], &sources = instruction.operands[1];
    if (targets.size() == sources.size()) return warp.write(targets[0], warp.read<Word>(sources[0]), mask);
    const int part_bits = 8 * sizeof(Word) / std::max(targets.size(), sources.size());
    const Word part_mask = Word(~Word(0)) >> (8 * sizeof(Word) - part_bits);
    Lanes<Word> whole = {};
    if (sources.size() == 1) {
        whole = warp.read<Word>(sources[0]);
    } else {
        for (size_t at = 0; at < sources.size(); at++) {
            const Lanes<u32> parts = warp.read<u32>(sources[at]);
            for (int lane = 0; lane < LANES; lane++) whole[lane] |= Word(parts[lane] & part_mask) << at * part_bits;
        }
    }
    for (size_t at = 0; at < targets.size(); at++) {
        Lanes<Word> parts;
        for (int lane = 0; lane < LANES; lane++) parts[lane] = whole[lane] >> at * part_bits;
        warp.write(targets[at], parts, mask);
    }
}

// A float that is already whole, as the nearest value of an integer type. NaN becomes zero.
template <class Int> Int clamped(f64 value) {
    using Limits = std::numeric_limits<Int>;
    return value != value           ? 0
           : value <= Limits::min() ? Limits::min()
           : value >= Limits::max() ? Limits::max()
                                    : Int(value);
}

// The conversions from a float that round it to a whole number: `.rni`, `.rzi`, `.rmi` and `.rpi`.
template <class To, class Float> void define_to_whole() {
    const Handler handler = lanewise([](Float a) -> To {
        if constexpr (std::is_integral_v<To>) return clamped<To>(std::nearbyint(a));
        else return std::nearbyint(a);
    });
    define_rounded("cvt", "i" + suffix<To>() + suffix<Float>(), 2, handler);
}

template <class From, class... To> void define_from_integer() {
    (define("cvt" + suffix<To>() + suffix<From>(), [](From a) { return To(a); }), ...);
    define_rounded("cvt", ".f32" + suffix<From>(), 2, lanewise([](From a) { return f32(a); }));
    define_rounded("cvt", ".f64" + suffix<From>(), 2, lanewise([](From a) { return f64(a); }));
    define("cvt.rn.f16" + suffix<From>(), [](From a) { return f16::nearest(a); });
    define_to_whole<From, f32>();
    define_to_whole<From, f64>();
}

template <class... Ints> void define_integer_conversions() { (define_from_integer<Ints, Ints...>(), ...); }

template <class Half> void define_half_conversions() {
    define("cvt.f32" + suffix<Half>(), [](Half a) -> f32 { return a; });
    define("cvt.rn" + suffix<Half>() + ".f32", [](f32 a) { return Half::nearest(a); });
    define("cvt.rn" + suffix<Half>() + "x2.f32", [](f32 high, f32 low) {
        return u32(Half::nearest(high).bits) << 16 | Half::nearest(low).bits;
    });
}

}  // namespace

void define_conversions() {
    for (const std::string kind : {"mov.b", "mov.u", "mov.s", "mov.f"}) {
        define(kind + "16", 2, move<u16>);
        define(kind + "32", 2, move<u32>);
        define(kind + "64", 2, move<u64>);
    }
    define_integer_conversions<s8, s16, s32, s64, u8, u16, u32, u64>();
    define_half_conversions<f16>(), define_half_conversions<bf16>();
    define_to_whole<f32, f32>(), define_to_whole<f64, f64>();
    define_rounded("cvt", ".f32.f64", 2, lanewise([](f64 a) { return f32(a); }));
    define("cvt.f64.f32", [](f32 a) { return f64(a); });
    define("cvt.sat.f32.f32", [](f32 a) { return saturated(a); });
}
