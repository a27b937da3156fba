// PTX's types, under their own names, and how each lies in a register.
#pragma once

#include <cmath>
#include <cstdint>
#include <string>
#include <type_traits>

using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using f32 = float;
using f64 = double;

template <class To, class From> To bit_cast(From from) { return __builtin_bit_cast(To, from); }

// The conversions have no branches, so that loops over lanes become vector code.
struct f16 {
    u16 bits;

    static f16 nearest(f32 value) {
        const u32 word = bit_cast<u32>(value), magnitude = word & 0x7FFFFFFF;
        const u32 normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
        // Beside 0.5, a float's last place is a subnormal half's, so this sum does the rounding.
        const u32 subnormal = bit_cast<u32>(bit_cast<f32>(magnitude) + 0.5f) - bit_cast<u32>(0.5f);
        const u32 finite = magnitude < 113 << 23 ? subnormal : normal < 0x7C00 ? normal : 0x7C00;
        return {u16(magnitude > 0x7F800000 ? 0x7FFF : finite | (word >> 16 & 0x8000))};
    }

    operator f32() const {
        const u32 magnitude = bits & 0x7FFF;
        const u32 normal = (magnitude << 13) + (magnitude < 0x7C00 ? 112 << 23 : 224 << 23);
        const u32 subnormal = bit_cast<u32>(s32(magnitude) * 0x1p-24f);
        return bit_cast<f32>((magnitude < 0x400 ? subnormal : normal) | u32(bits & 0x8000) << 16);
    }
};

struct bf16 {
    u16 bits;

    static bf16 nearest(f32 value) {
        const u32 word = bit_cast<u32>(value);
        return {u16(value != value ? 0x7FFF : (word + 0x7FFF + (word >> 16 & 1)) >> 16)};
    }

    operator f32() const { return bit_cast<f32>(u32(bits) << 16); }
};

struct tf32 {
    u32 bits;

    operator f32() const { return bit_cast<f32>(bits & 0xFFFFE000); }
};

template <class Value> constexpr bool is_half = std::is_same_v<Value, f16> || std::is_same_v<Value, bf16>;

// The type as the last part of an instruction's spelling, such as ".s32".
template <class Value> std::string suffix() {
    if (std::is_same_v<Value, bf16>) return ".bf16";
    if (std::is_same_v<Value, tf32>) return ".tf32";
    const char* kind = !std::is_integral_v<Value> ? ".f" : std::is_signed_v<Value> ? ".s" : ".u";
    return kind + std::to_string(8 * sizeof(Value));
}

template <class Value> std::string bits_suffix() { return ".b" + std::to_string(8 * sizeof(Value)); }

template <class Value> Value from_word(u32 word) {
    if constexpr (std::is_integral_v<Value>) return Value(word);
    else if constexpr (is_half<Value>) return {u16(word)};
    else return bit_cast<Value>(word);
}

template <class Value> u32 low_word(Value value) {
    if constexpr (std::is_integral_v<Value>) return value;
    else if constexpr (is_half<Value>) return value.bits;
    else if constexpr (sizeof(Value) == 4) return bit_cast<u32>(value);
    else return bit_cast<u64>(value);
}

template <class Value> u32 high_word(Value value) {
    if constexpr (sizeof(Value) == 8) return bit_cast<u64>(value) >> 32;
    else if constexpr (std::is_signed_v<Value> && std::is_integral_v<Value>) return value < 0 ? ~0u : 0;
    else return 0;
}

// What `.ftz` does to inputs and results.
inline f32 flushed(f32 value) { return std::fabs(value) < 0x1p-126f ? std::copysign(0.0f, value) : value; }

// What `.sat` does to a result. NaN becomes zero.
inline f32 saturated(f32 value) { return value > 1 ? 1 : value > 0 ? value : 0; }
