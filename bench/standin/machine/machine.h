// The state of a running PTX kernel, and the table of the instructions that the interpreter knows.
//
// An instruction runs for the 32 lanes of a warp at once. Blocks run one after another, and within a block each warp
// runs alone up to the next barrier. Both orders are shuffled for every launch.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "numbers.h"
#include "shared_memory.h"

constexpr int LANES = 32;
using Mask = uint32_t;  // a bit for each lane
constexpr Mask ALL_LANES = ~0u;

template <class Value> struct alignas(32) Lanes : std::array<Value, LANES> {};

// Eight lanes, as the processor holds them.
template <class Value> using Eight [[gnu::vector_size(8 * sizeof(Value))]] = Value;

template <class Visit> void for_each_lane(Mask mask, Visit visit) {
    for (; mask; mask &= mask - 1) visit(__builtin_ctz(mask));
}

// A register, by its row in the register file. A row holds 32 bits for each lane, so a 64-bit register takes two.
// Immediates, addresses of variables and special registers all have rows too.
struct Register {
    int row, bits;
};

// One register, a vector `{a, b}`, a pair `d|p`, or an address `[base + offset]`.
using Operand = std::vector<Register>;

struct Warp;
struct Instruction;
using Handler = std::function<void(Warp&, const Instruction&, Mask)>;

enum class Flow {
    NEXT,
    WHOLE_WARP,   // every lane must arrive before it runs, as `.aligned` demands
    NAMED_LANES,  // the lanes in its last operand must arrive
    BRANCH,
    BARRIER,
    EXIT,
};

struct Definition {
    Handler handler;
    Flow flow;
};

struct Instruction {
    const Definition* definition;
    std::vector<Operand> operands;
    int guard;  // the row of its predicate, or -1
    bool is_negated;
    bool has_result;  // in its first operand
    bool is_move, is_wgmma;
    int target;  // of a branch

    Register operator[](int operand) const { return operands[operand][0]; }
};

// Add an instruction under its whole spelling, so that a modifier that nobody thought of is an unknown instruction.
void define(const std::string& spelling, int operand_count, Handler handler, Flow flow = Flow::NEXT);
void define_arithmetic();
void define_conversions();
void define_memory_accesses();
void define_warp_collectives();
void define_tensor_cores();

struct Extent {
    uint64_t start, stop;
};

// What the warps of the running block have in common.
struct Block {
    SharedMemory shared;
    std::vector<uint8_t> parameters;
    std::vector<Extent> allocations;  // of global memory, in order
    std::vector<uint8_t> local;       // `local_bytes` for each thread
    uint64_t local_bytes;
};

// The lanes of a warp that are at one instruction.
struct Path {
    int next;
    Mask lanes;
    bool is_at_barrier;
};

// One `cp.async` of a warp, whose data lands only when it is waited for.
struct AsyncCopy {
    Mask lanes;
    int bytes;
    Lanes<uint32_t> group, target;
    Lanes<std::array<uint8_t, 16>> data;
};

// The `wgmma` instructions of a warp that have not been waited for. Their groups are numbered from 1.
struct RunningWgmmas {
    uint32_t committed = 0, retired = 0;
    std::vector<uint32_t> read_by, written_by;                     // for each row, the last group to use it
    std::deque<std::pair<uint32_t, std::vector<uint32_t>>> tiles;  // a group, and the 16-byte pieces that it reads
};

struct Warp {
    Block* block;
    int index;
    std::vector<Lanes<uint32_t>> rows;
    std::vector<Path> paths;
    Mask alive;
    Mask early;  // the lanes of a dependent launch that have not yet waited for the kernel before it
    std::deque<AsyncCopy> copies;
    Lanes<uint32_t> committed_copies;
    RunningWgmmas wgmmas;

    template <class Value> Value read(Register source, int lane) const {
        if constexpr (sizeof(Value) == 8) {
            return bit_cast<Value>(rows[source.row][lane] | uint64_t(rows[source.row + 1][lane]) << 32);
        } else {
            return from_word<Value>(rows[source.row][lane]);
        }
    }

    template <class Value> Lanes<Value> read(Register source) const {
        Lanes<Value> values;
        for (int lane = 0; lane < LANES; lane++) values[lane] = read<Value>(source, lane);
        return values;
    }

    // An integer that is narrower than its register is extended as its type says.
    template <class Value> void write(Register target, const Lanes<Value>& values, Mask mask) {
        Lanes<uint32_t> words;
        if constexpr (sizeof(Value) == 4) {
            write_row(target.row, reinterpret_cast<const Lanes<uint32_t>&>(values), mask);
        } else {
            for (int lane = 0; lane < LANES; lane++) words[lane] = low_word(values[lane]);
            write_row(target.row, words, mask);
        }
        if (target.bits < 64) return;
        for (int lane = 0; lane < LANES; lane++) words[lane] = high_word(values[lane]);
        write_row(target.row + 1, words, mask);
    }

    void write_row(int row, const Lanes<uint32_t>& words, Mask mask);
    Mask lanes_where(int row) const;
    Lanes<uint64_t> addresses(const Operand& address) const;
};

void land_copies(Warp& warp, Mask lanes, int64_t groups_left);  // with -1, also those that were never committed
void retire_wgmmas(Warp& warp, uint32_t last_group);
void check_wgmma_registers(Warp& warp, const Instruction& instruction);

// The handler that applies a function to each lane. The function's signature gives the types of the operands.
template <class Function, class Result, class... Inputs, size_t... POSITIONS>
Handler lanewise(Function function, Result (Function::*)(Inputs...) const, std::index_sequence<POSITIONS...>) {
    return [function](Warp& warp, const Instruction& instruction, Mask mask) {
        const Register inputs[] = {instruction[1 + POSITIONS]...};
        Lanes<Result> results;
        for (int lane = 0; lane < LANES; lane++) {
            results[lane] = function(warp.read<Inputs>(inputs[POSITIONS], lane)...);
        }
        if (instruction.operands[0].size() > 1) throw Fault{UNSUPPORTED, "a second result is not supported"};
        warp.write(instruction[0], results, mask);
    };
}

template <class Function, class Result, class... Inputs> constexpr int arity(Result (Function::*)(Inputs...) const) {
    return sizeof...(Inputs);
}

template <class Function> Handler lanewise(Function function) {
    return lanewise(function, &Function::operator(), std::make_index_sequence<arity(&Function::operator())>());
}

template <class Function> void define(const std::string& spelling, Function function) {
    define(spelling, 1 + arity(&Function::operator()), lanewise(function));
}

// Define an instruction once for each of the modifiers `.rn`, `.rz`, `.rm` and `.rp`, between these two parts.
void define_rounded(const std::string& before, const std::string& after, int operand_count, Handler handler);
