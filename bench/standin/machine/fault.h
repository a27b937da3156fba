#pragma once

#include <string>

// The CUDA error that a fault is reported as. A card reports no race, so those are launch failures.
enum Status { ILLEGAL_ADDRESS = 700, UNSUPPORTED = 715, MISALIGNED_ADDRESS = 716, LAUNCH_FAILED = 719 };

// Thrown for anything that PTX leaves undefined, and for anything that the interpreter cannot run.
struct Fault {
    Status status;
    std::string message;
};
