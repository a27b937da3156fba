// Runs a kernel's blocks and warps: branches, convergence and barriers. `interpreter.py` calls what is at the end.
#include "machine.h"

#include <cfenv>
#include <map>
#include <numeric>
#include <random>

namespace {

constexpr int64_t MAX_BRANCHES = int64_t(1) << 28;  // of one block, beyond which it is taken to loop for ever

// The first rows of a register file, in the order of `SPECIAL_REGISTERS` in ptx.py. The first four have x, y and z.
enum SpecialRow { TID = 0, NTID = 3, CTAID = 6, NCTAID = 9, LANEID = 12, WARPID = 13 };

struct Kernel {
    std::vector<Instruction> code;
    std::vector<std::pair<int, u64>> constants;  // a register's row, and its value
    int rows;
};

struct Launch {
    u32 grid[3], block[3];
    u32 shared_bytes, local_bytes, seed;
    bool is_dependent;
    const uint8_t* parameters;
    u64 parameter_bytes;
    const Extent* allocations;
    u64 allocation_count;
};

struct Report {
    int status, instruction, block, warp;
    char message[240];
};

std::map<std::pair<std::string, int>, Definition> definitions;

class Grid {
public:
    Grid(const Kernel& kernel, const Launch& launch, Report& position)
        : kernel(kernel),
          launch(launch),
          position(position),
          threads(launch.block[0] * launch.block[1] * launch.block[2]),
          block{
              SharedMemory(launch.shared_bytes),
              {launch.parameters, launch.parameters + launch.parameter_bytes},
              {launch.allocations, launch.allocations + launch.allocation_count},
              std::vector<uint8_t>(threads * launch.local_bytes, 0xFF),
              launch.local_bytes},
          warps((threads + LANES - 1) / LANES),
          random(launch.seed) {
        for (size_t index = 0; index < warps.size(); index++) prepare(warps[index], index);
    }

    void run() {
        for (u32 number : shuffled(launch.grid[0] * launch.grid[1] * launch.grid[2])) run_block(number);
    }

private:
    std::vector<u32> shuffled(u32 count) {
        std::vector<u32> numbers(count);
        std::iota(numbers.begin(), numbers.end(), 0);
        std::shuffle(numbers.begin(), numbers.end(), random);
        return numbers;
    }

    static u32 coordinate(u32 number, const u32* sizes, int axis) {
        return axis ? coordinate(number / sizes[0], sizes + 1, axis - 1) : number % sizes[0];
    }

    void prepare(Warp& warp, int index) {
        Lanes<u32> undefined;
        undefined.fill(~0u);
        warp.block = &block;
        warp.index = index;
        warp.rows.assign(kernel.rows, undefined);
        for (auto [row, value] : kernel.constants) {
            warp.rows[row].fill(low_word(value));
            warp.rows[row + 1].fill(high_word(value));
        }
        for (int axis = 0; axis < 3; axis++) {
            for (int lane = 0; lane < LANES; lane++) {
                warp.rows[TID + axis][lane] = coordinate(index * LANES + lane, launch.block, axis);
            }
            warp.rows[NTID + axis].fill(launch.block[axis]);
            warp.rows[NCTAID + axis].fill(launch.grid[axis]);
        }
        std::iota(warp.rows[LANEID].begin(), warp.rows[LANEID].end(), 0);
        warp.rows[WARPID].fill(index);
    }

    void run_block(u32 number) {
        position.block = number;
        branches = 0;
        block.shared.begin_block();
        for (Warp& warp : warps) {
            for (int axis = 0; axis < 3; axis++) warp.rows[CTAID + axis].fill(coordinate(number, launch.grid, axis));
            warp.alive = ALL_LANES >> std::max(0, (warp.index + 1) * LANES - threads);
            warp.early = launch.is_dependent ? warp.alive : 0;
            warp.paths = {{0, warp.alive, false}};
        }
        do {
            for (u32 index : shuffled(warps.size())) run_to_barrier(warps[index]);
        } while (release_barrier());
        for (Warp& warp : warps) {
            land_copies(warp, ALL_LANES, -1);
            retire_wgmmas(warp, ++warp.wgmmas.committed);
        }
    }

    // Returns false if every thread has ended. Those that have ended count as having arrived, as they do on a card.
    bool release_barrier() {
        int barrier = -1;
        for (Warp& warp : warps) {
            for (Path& path : warp.paths) {
                if (barrier >= 0 && path.next != barrier) {
                    throw Fault{LAUNCH_FAILED, "the threads of a block wait at different barriers"};
                }
                barrier = path.next;
                path.is_at_barrier = false;
            }
        }
        block.shared.synchronize_block();
        return barrier >= 0;
    }

    // The path that is furthest behind goes first, so that the lanes meet again where their branches do.
    void run_to_barrier(Warp& warp) {
        position.warp = warp.index;
        while (true) {
            merge(warp.paths);
            const auto ready = std::find_if(warp.paths.begin(), warp.paths.end(), [&](const Path& path) {
                return !path.is_at_barrier && has_converged(warp, path);
            });
            if (ready == warp.paths.end()) break;
            const Path path = *ready;
            const auto later = warp.paths.erase(ready);
            advance(warp, path, later == warp.paths.end() ? -1 : later->next);
        }
        for (const Path& path : warp.paths) {
            if (path.is_at_barrier) continue;
            position.instruction = path.next;
            throw Fault{LAUNCH_FAILED, "some lanes of the warp never arrive"};
        }
    }

    // Sort the paths, and join those that are at the same place.
    static void merge(std::vector<Path>& paths) {
        if (paths.size() < 2) return;
        const auto place = [](const Path& path) { return 2 * path.next - path.is_at_barrier; };
        std::sort(paths.begin(), paths.end(), [&](const Path& a, const Path& b) { return place(a) < place(b); });
        for (size_t at = paths.size() - 1; at > 0; at--) {
            if (place(paths[at]) != place(paths[at - 1])) continue;
            paths[at - 1].lanes |= paths[at].lanes;
            paths.erase(paths.begin() + at);
        }
    }

    bool has_converged(const Warp& warp, const Path& path) const {
        if (path.lanes == warp.alive) return true;
        const Instruction& instruction = kernel.code[path.next];
        Mask needed = instruction.definition->flow == Flow::WHOLE_WARP ? ALL_LANES : 0;
        if (instruction.definition->flow == Flow::NAMED_LANES) {
            const Register members = instruction.operands.back()[0];
            for_each_lane(
                active(warp, instruction, path.lanes), [&](int lane) { needed |= warp.read<u32>(members, lane); });
        }
        return !(needed & warp.alive & ~path.lanes);
    }

    static Mask active(const Warp& warp, const Instruction& instruction, Mask lanes) {
        if (instruction.guard < 0) return lanes;
        return lanes & (warp.lanes_where(instruction.guard) ^ (instruction.is_negated ? ALL_LANES : 0));
    }

    // Run a path until it branches, has to wait, or gets to `stop`. Then give its lanes back to the warp.
    void advance(Warp& warp, Path path, int stop) {
        for (; path.next != stop && has_converged(warp, path); path.next++) {
            const Instruction& instruction = kernel.code[position.instruction = path.next];
            const Flow flow = instruction.definition->flow;
            const Mask lanes = active(warp, instruction, path.lanes);
            if (!lanes) continue;
            if (flow == Flow::BRANCH || flow == Flow::BARRIER || flow == Flow::EXIT) {
                if (++branches > MAX_BRANCHES) throw Fault{LAUNCH_FAILED, "the block seems to loop for ever"};
                if (flow == Flow::BARRIER && warp.lanes_where(instruction[0].row) & lanes) {
                    throw Fault{UNSUPPORTED, "a barrier other than number 0 is not supported"};
                }
                if (flow == Flow::EXIT && warp.early & lanes) {  // the next kernel's wait would then not cover it
                    throw Fault{LAUNCH_FAILED, "a thread ends before its wait for the earlier kernel"};
                }
                if (flow == Flow::BRANCH) warp.paths.push_back({instruction.target, lanes, false});
                if (flow == Flow::BARRIER) warp.paths.push_back({path.next + 1, lanes, true});
                if (flow == Flow::EXIT) warp.alive &= ~lanes;
                path = {path.next + 1, path.lanes & ~lanes, false};
                break;
            }
            if (flow == Flow::WHOLE_WARP && lanes != ALL_LANES) {
                throw Fault{LAUNCH_FAILED, "only some lanes of the warp take part"};
            }
            if (!warp.wgmmas.tiles.empty()) check_wgmma_registers(warp, instruction);
            instruction.definition->handler(warp, instruction, lanes);
        }
        if (path.lanes) warp.paths.push_back(path);
    }

    const Kernel& kernel;
    const Launch& launch;
    Report& position;
    const int threads;
    Block block;
    std::vector<Warp> warps;
    std::minstd_rand random;
    int64_t branches = 0;
};

void define_all() {
    for (const char* spelling : {"bra", "bra.uni"}) define(spelling, 0, nullptr, Flow::BRANCH);
    for (const char* spelling : {"ret", "exit"}) define(spelling, 0, nullptr, Flow::EXIT);
    for (const char* spelling : {"bar.sync", "barrier.sync", "barrier.sync.aligned"}) {
        define(spelling, 1, nullptr, Flow::BARRIER);
    }
    define("trap", 0, [](Warp&, const Instruction&, Mask) { throw Fault{LAUNCH_FAILED, "the kernel trapped"}; });
    define("griddepcontrol.wait", 0, [](Warp& warp, const Instruction&, Mask lanes) { warp.early &= ~lanes; });
    define("griddepcontrol.launch_dependents", 0, [](Warp&, const Instruction&, Mask) {});
    define_arithmetic();
    define_conversions();
    define_memory_accesses();
    define_warp_collectives();
    define_tensor_cores();
}

}  // namespace

void define(const std::string& spelling, int operand_count, Handler handler, Flow flow) {
    definitions[{spelling, operand_count}] = {handler, flow};
}

void define_rounded(const std::string& before, const std::string& after, int operand_count, Handler handler) {
    define(before + ".rn" + after, operand_count, handler);
    for (auto [name, mode] : {std::pair{".rz", FE_TOWARDZERO}, {".rm", FE_DOWNWARD}, {".rp", FE_UPWARD}}) {
        define(
            before + name + after, operand_count,
            [handler, mode = mode](Warp& warp, const Instruction& instruction, Mask mask) {
                std::fesetround(mode);
                handler(warp, instruction, mask);
                std::fesetround(FE_TONEAREST);
            });
    }
}

void Warp::write_row(int row, const Lanes<u32>& words, Mask mask) {
    const auto* sources = reinterpret_cast<const Eight<u32>*>(&words);
    auto* targets = reinterpret_cast<Eight<u32>*>(&rows[row]);
#pragma GCC unroll 4
    for (int at = 0; at < LANES / 8; at++) {
        const Eight<u32> is_written = mask >> 8 * at & Eight<u32>{1, 2, 4, 8, 16, 32, 64, 128};
        targets[at] = mask == ALL_LANES ? sources[at] : is_written ? sources[at] : targets[at];
    }
}

Mask Warp::lanes_where(int row) const {
    Mask mask = 0;
    for (int lane = 0; lane < LANES; lane++) mask |= Mask(rows[row][lane] != 0) << lane;
    return mask;
}

// In a 32-bit register, an address of shared memory wraps around as its offset is added.
Lanes<u64> Warp::addresses(const Operand& address) const {
    const Register base = address[0];
    const u64 offset = read<u64>(address[1], 0);
    Lanes<u64> sums;
    if (base.bits == 64) {
        for (int lane = 0; lane < LANES; lane++) sums[lane] = read<u64>(base, lane) + offset;
    } else {
        for (int lane = 0; lane < LANES; lane++) sums[lane] = read<u32>(base, lane) + u32(offset);
    }
    return sums;
}

// Returns null for an instruction that is not known.
extern "C" const Definition* find_definition(const char* spelling, int operand_count) {
    if (definitions.empty()) define_all();
    const auto found = definitions.find({spelling, operand_count});
    return found == definitions.end() ? nullptr : &found->second;
}

// `words` is what `_encode` in interpreter.py gives.
extern "C" Kernel* load_kernel(const s64* words) {
    const auto next = [&] { return *words++; };
    Kernel* kernel = new Kernel;
    kernel->rows = next();
    kernel->constants.resize(next());
    for (auto& [row, value] : kernel->constants) row = next(), value = next();
    kernel->code.resize(next());
    for (Instruction& instruction : kernel->code) {
        instruction.definition = reinterpret_cast<const Definition*>(next());
        instruction.guard = next(), instruction.is_negated = next(), instruction.target = next();
        instruction.has_result = next(), instruction.is_move = next(), instruction.is_wgmma = next();
        instruction.operands.resize(next());
        for (Operand& operand : instruction.operands) {
            operand.resize(next());
            for (Register& part : operand) part.row = next(), part.bits = next();
        }
    }
    return kernel;
}

extern "C" void free_kernel(Kernel* kernel) { delete kernel; }

// A fault ends the launch, and leaves its status, its place and its message in the report.
extern "C" void run_kernel(const Kernel* kernel, const Launch* launch, Report* report) {
    try {
        Grid(*kernel, *launch, *report).run();
    } catch (const Fault& fault) {
        std::fesetround(FE_TONEAREST);
        report->status = fault.status;
        fault.message.copy(report->message, sizeof report->message - 1);
    }
}
