// Arithmetic, logic and comparisons. An approximate instruction gets the C library's result, which is closer.
#include "machine.h"

namespace {

template <class Int> constexpr u32 BITS = 8 * sizeof(Int);

template <class Int> struct Widened;
template <> struct Widened<s16> { using Type = s32; };
template <> struct Widened<u16> { using Type = u32; };
template <> struct Widened<s32> { using Type = s64; };
template <> struct Widened<u32> { using Type = u64; };
template <> struct Widened<s64> { using Type = __int128; };
template <> struct Widened<u64> { using Type = unsigned __int128; };

template <class Int> void define_integers() {
    using Wide = typename Widened<Int>::Type;
    const std::string type = suffix<Int>();
    define("add" + type, [](Int a, Int b) -> Int { return a + b; });
    define("sub" + type, [](Int a, Int b) -> Int { return a - b; });
    define("mul.lo" + type, [](Int a, Int b) -> Int { return a * b; });
    define("mul.hi" + type, [](Int a, Int b) -> Int { return Wide(a) * b >> BITS<Int>; });
    define("mad.lo" + type, [](Int a, Int b, Int c) -> Int { return a * b + c; });
    define("min" + type, [](Int a, Int b) { return a < b ? a : b; });
    define("max" + type, [](Int a, Int b) { return a > b ? a : b; });
    // Dividing by zero gives an unspecified value, and no fault.
    define("div" + type, [](Int a, Int b) -> Int { return b ? Wide(a) / b : -1; });
    define("rem" + type, [](Int a, Int b) -> Int { return b ? Wide(a) % b : -1; });
    define("setp.eq" + type, [](Int a, Int b) { return a == b; });
    define("setp.ne" + type, [](Int a, Int b) { return a != b; });
    define("setp.lt" + type, [](Int a, Int b) { return a < b; });
    define("setp.le" + type, [](Int a, Int b) { return a <= b; });
    define("setp.gt" + type, [](Int a, Int b) { return a > b; });
    define("setp.ge" + type, [](Int a, Int b) { return a >= b; });
    if constexpr (sizeof(Int) < 8) {
        define("mul.wide" + type, [](Int a, Int b) -> Wide { return Wide(a) * b; });
        define("mad.wide" + type, [](Int a, Int b, Wide c) -> Wide { return Wide(a) * b + c; });
    }
    if constexpr (std::is_signed_v<Int>) {
        define("neg" + type, [](Int a) -> Int { return -a; });
        define("abs" + type, [](Int a) -> Int { return a < 0 ? -a : a; });
        define("shr" + type, [](Int a, u32 count) -> Int { return a >> std::min(count, BITS<Int> - 1); });
    } else {
        const auto shift = [](Int a, u32 count) -> Int { return count < BITS<Int> ? a >> count : 0; };
        define("shr" + type, shift);
        define("shr" + bits_suffix<Int>(), shift);
    }
    if constexpr (sizeof(Int) > 2) {
        define("bfe" + type, [](Int a, u8 start, u8 length) -> Int {
            const u32 end = std::min<u32>(start + length, BITS<Int>), kept = end - std::min<u32>(start, end - 1);
            if (!length || (start >= end && !std::is_signed_v<Int>)) return 0;
            return Int(a << (BITS<Int> - end)) >> (BITS<Int> - kept);
        });
    }
}

template <class Word> void define_bits() {
    const std::string type = bits_suffix<Word>();
    define("and" + type, [](Word a, Word b) -> Word { return a & b; });
    define("or" + type, [](Word a, Word b) -> Word { return a | b; });
    define("xor" + type, [](Word a, Word b) -> Word { return a ^ b; });
    define("not" + type, [](Word a) -> Word { return ~a; });
    define("shl" + type, [](Word a, u32 count) -> Word { return count < BITS<Word> ? a << count : 0; });
    define("setp.eq" + type, [](Word a, Word b) { return a == b; });
    define("setp.ne" + type, [](Word a, Word b) { return a != b; });
    for (const char* kind : {".b", ".u", ".s", ".f"}) {
        define("selp" + (kind + std::to_string(BITS<Word>)), [](Word a, Word b, u32 is_first) {
            return is_first ? a : b;
        });
    }
    if constexpr (sizeof(Word) > 2) {
        define("popc" + type, [](Word a) -> u32 { return __builtin_popcountll(a); });
        define("clz" + type, [](Word a) -> u32 { return a ? __builtin_clzll(a) - (64 - BITS<Word>) : BITS<Word>; });
        define("bfi" + type, [](Word field, Word base, u8 start, u8 length) -> Word {
            if (start >= BITS<Word>) return base;
            const Word mask = (length < BITS<Word> ? (Word(1) << length) - 1 : ~Word(0)) << start;
            return (base & ~mask) | (field << start & mask);
        });
    }
}

template <class First, class Second> void define_dp4a(const std::string& types) {
    define("dp4a" + types, [](u32 a, u32 b, s32 sum) {
        for (int shift = 0; shift < 32; shift += 8) sum += First(a >> shift) * Second(b >> shift);
        return sum;
    });
}

void define_words() {
    // Each selector picks one of eight bytes, or with its top bit set, that byte's sign.
    define("prmt.b32", [](u32 low, u32 high, u32 selectors) {
        u32 result = 0;
        for (int byte = 0; byte < 4; byte++) {
            const u32 selector = selectors >> 4 * byte,
                      picked = (selector & 4 ? high : low) >> 8 * (selector & 3) & 0xFF;
            result |= (selector & 8 ? (picked >> 7) * 0xFF : picked) << 8 * byte;
        }
        return result;
    });
    define("lop3.b32", [](u32 a, u32 b, u32 c, u32 table) {
        u32 result = 0;
        for (int row = 0; row < 8; row++) {
            result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
        }
        return result;
    });
    define("shf.l.wrap.b32", [](u32 low, u32 high, u32 n) -> u32 { return (u64(high) << 32 | low) << (n & 31) >> 32; });
    define("shf.r.wrap.b32", [](u32 low, u32 high, u32 n) -> u32 { return (u64(high) << 32 | low) >> (n & 31); });
    define_dp4a<s8, s8>(".s32.s32");
    define_dp4a<s8, u8>(".s32.u32");
    define_dp4a<u8, s8>(".u32.s32");
    define_dp4a<u8, u8>(".u32.u32");
}

void define_predicates() {
    define("mov.pred", [](u32 a) { return a != 0; });
    define("not.pred", [](u32 a) { return a == 0; });
    define("and.pred", [](u32 a, u32 b) -> bool { return (a != 0) & (b != 0); });
    define("or.pred", [](u32 a, u32 b) { return (a | b) != 0; });
    define("xor.pred", [](u32 a, u32 b) { return (a != 0) != (b != 0); });
}

// The same function, with subnormal inputs and results taken as zeros.
template <class Function, class... Inputs> auto flushing(Function function, f32 (Function::*)(Inputs...) const) {
    return [function](Inputs... inputs) { return flushed(function(flushed(inputs)...)); };
}

template <class Function> void define_with_ftz(const std::string& name, Function function) {
    define(name + ".f32", function);
    define(name + ".ftz.f32", flushing(function, &Function::operator()));
}

// An instruction with a rounding modifier. Without one it rounds to nearest, where PTX allows that spelling.
template <class Float, class Function> void define_rounding(const std::string& name, Function function) {
    const int operand_count = 1 + arity(&Function::operator());
    define(name + suffix<Float>(), function);
    define_rounded(name, suffix<Float>(), operand_count, lanewise(function));
    if constexpr (std::is_same_v<Float, f32>) {
        define(name + ".ftz.f32", flushing(function, &Function::operator()));
        define_rounded(name, ".ftz.f32", operand_count, lanewise(flushing(function, &Function::operator())));
    }
}

// These ignore a NaN, and put -0 below +0.
template <class Float> Float smaller(Float a, Float b) {
    return b != b || a < b || (a == b && std::signbit(a)) ? a : b;
}
template <class Float> Float larger(Float a, Float b) { return -smaller(-a, -b); }

template <class Float> void define_comparisons() {
    const std::string type = suffix<Float>();
    define("setp.eq" + type, [](Float a, Float b) { return a == b; });
    define("setp.ne" + type, [](Float a, Float b) { return a < b || a > b; });
    define("setp.lt" + type, [](Float a, Float b) { return a < b; });
    define("setp.le" + type, [](Float a, Float b) { return a <= b; });
    define("setp.gt" + type, [](Float a, Float b) { return a > b; });
    define("setp.ge" + type, [](Float a, Float b) { return a >= b; });
    define("setp.equ" + type, [](Float a, Float b) { return !(a < b || a > b); });
    define("setp.neu" + type, [](Float a, Float b) { return a != b; });
    define("setp.ltu" + type, [](Float a, Float b) { return !(a >= b); });
    define("setp.leu" + type, [](Float a, Float b) { return !(a > b); });
    define("setp.gtu" + type, [](Float a, Float b) { return !(a <= b); });
    define("setp.geu" + type, [](Float a, Float b) { return !(a < b); });
    define("setp.num" + type, [](Float a, Float b) { return a == a && b == b; });
    define("setp.nan" + type, [](Float a, Float b) { return a != a || b != b; });
}

template <class Float> void define_floats() {
    const std::string type = suffix<Float>();
    define_rounding<Float>("add", [](Float a, Float b) { return a + b; });
    define_rounding<Float>("sub", [](Float a, Float b) { return a - b; });
    define_rounding<Float>("mul", [](Float a, Float b) { return a * b; });
    define_rounding<Float>("div", [](Float a, Float b) { return a / b; });
    define_rounding<Float>("fma", [](Float a, Float b, Float c) { return std::fma(a, b, c); });
    define_rounding<Float>("rcp", [](Float a) { return 1 / a; });
    define_rounding<Float>("sqrt", [](Float a) { return std::sqrt(a); });
    define("neg" + type, [](Float a) { return -a; });
    define("abs" + type, [](Float a) { return std::fabs(a); });
    define("min" + type, [](Float a, Float b) { return smaller(a, b); });
    define("max" + type, [](Float a, Float b) { return larger(a, b); });
    define("min" + type, [](Float a, Float b, Float c) { return smaller(smaller(a, b), c); });  // from sm_100 on
    define("max" + type, [](Float a, Float b, Float c) { return larger(larger(a, b), c); });
    define("copysign" + type, [](Float sign, Float a) { return std::copysign(a, sign); });
    define_comparisons<Float>();
}

void define_approximations() {
    define_with_ftz("div.full", [](f32 a, f32 b) { return a / b; });
    define_with_ftz("div.approx", [](f32 a, f32 b) { return std::fabs(b) > 0x1p126f ? a * flushed(1 / b) : a / b; });
    define_with_ftz("rcp.approx", [](f32 a) { return 1 / a; });
    define_with_ftz("sqrt.approx", [](f32 a) { return std::sqrt(a); });
    define_with_ftz("rsqrt.approx", [](f32 a) { return 1 / std::sqrt(a); });
    define_with_ftz("ex2.approx", [](f32 a) { return std::exp2(a); });
    define_with_ftz("lg2.approx", [](f32 a) { return std::log2(a); });
    define_with_ftz("sin.approx", [](f32 a) { return std::sin(a); });
    define_with_ftz("cos.approx", [](f32 a) { return std::cos(a); });
    define("tanh.approx.f32", [](f32 a) { return std::tanh(a); });
}

// An instruction on one 16-bit float and on a pair. It computes in float32, so `fma` may be off in its last bit.
template <class Half, class Function, class... Inputs>
void define_on_halves(const std::string& name, Function function, f32 (Function::*)(Inputs...) const) {
    const auto at = [function](int shift, auto... words) -> u32 {
        return Half::nearest(function(from_word<Half>(words >> shift)...)).bits;
    };
    for (const char* rounding : {"", ".rn"}) {
        const std::string spelling = name + rounding + suffix<Half>();
        define(spelling, [at](decltype(u32(Inputs()))... words) { return at(0, words...); });
        define(spelling + "x2", [at](decltype(u32(Inputs()))... words) {
            return at(0, words...) | at(16, words...) << 16;
        });
    }
}

template <class Half> void define_halves() {
    const auto add = [](const char* name, auto function) {
        define_on_halves<Half>(name, function, &decltype(function)::operator());
    };
    add("add", [](f32 a, f32 b) { return a + b; });
    add("sub", [](f32 a, f32 b) { return a - b; });
    add("mul", [](f32 a, f32 b) { return a * b; });
    add("fma", [](f32 a, f32 b, f32 c) { return std::fma(a, b, c); });
    add("neg", [](f32 a) { return -a; });
    add("abs", [](f32 a) { return std::fabs(a); });
}

// Two float32 in one 64-bit register, which chips have from sm_100 on.
template <class Function, class... Inputs>
void define_on_pairs(const std::string& name, Function function, f32 (Function::*)(Inputs...) const) {
    const auto on_pairs = [function](decltype(u64(Inputs()))... pairs) {
        const u64 high = bit_cast<u32>(function(bit_cast<f32>(high_word(pairs))...));
        return high << 32 | bit_cast<u32>(function(bit_cast<f32>(low_word(pairs))...));
    };
    for (const char* rounding : {"", ".rn"}) define(name + rounding + ".f32x2", on_pairs);
}

void define_pairs() {
    const auto add = [](const char* name, auto function) {
        define_on_pairs(name, function, &decltype(function)::operator());
    };
    add("add", [](f32 a, f32 b) { return a + b; });
    add("sub", [](f32 a, f32 b) { return a - b; });
    add("mul", [](f32 a, f32 b) { return a * b; });
    add("fma", [](f32 a, f32 b, f32 c) { return std::fma(a, b, c); });
}

}  // namespace

void define_arithmetic() {
    define_integers<s16>(), define_integers<s32>(), define_integers<s64>();
    define_integers<u16>(), define_integers<u32>(), define_integers<u64>();
    define_bits<u16>(), define_bits<u32>(), define_bits<u64>();
    define_words();
    define_predicates();
    define_floats<f32>(), define_floats<f64>();
    define_approximations();
    define_halves<f16>(), define_halves<bf16>();
    define_pairs();
}
