"""The native loop that the team's threads run. `tables.py` draws the tables that it walks.

No barrier counts threads. A call may start once a given number of tasks are finished, and whoever is there claims its
tasks. So a thread that is asleep or was descheduled holds up nobody, unless it is in the middle of a task.

A call's tasks are cut into equal queues, one for each NUMA node. A thread empties its own node's, and then the others.
"""

from typing import Any

from llvmlite import ir
from numba import types

from kernels_cpu import tables
from kernels_cpu.native import Pointer, PointerType, Task, call, inline, instruction, share
from kernels_cpu.target import current_target

_SPINS_BEFORE_YIELDING = 256  # some microseconds: most waits are shorter, unless a thread has lost its core
_SPINS_BEFORE_SLEEPING = 4096  # some milliseconds: longer than Python takes between two steps


@instruction(types.int64)
def _read(builder: Any, cell: Any) -> Any:
    return builder.load_atomic(cell, "seq_cst", 8)


@instruction(types.void)
def _publish(builder: Any, cell: Any, value: Any) -> None:
    builder.store_atomic(value, cell, "seq_cst", 8)


@instruction(types.int64)
def _fetch_add(builder: Any, cell: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", cell, amount, "seq_cst")


@instruction(PointerType("int64"))
def _cells_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.IntType(64).as_pointer())


@instruction(types.void)
def _invoke(builder: Any, kernel: Any, arguments: Any, task: Any, tasks: Any, scratch: Any) -> None:
    operands = [arguments, task, tasks, builder.inttoptr(scratch, ir.IntType(8).as_pointer())]
    signature = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    builder.call(builder.inttoptr(kernel, signature.as_pointer()), operands)


@instruction(types.void)
def _pause(builder: Any) -> None:
    if current_target().is_x86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@instruction(types.void)
def _yield_core(builder: Any) -> None:
    call(builder, "sched_yield", ir.IntType(32))


@inline
def _relax(spins: int) -> int:
    if spins < _SPINS_BEFORE_YIELDING:
        _pause()
    else:
        _yield_core()
    return spins + 1


@inline
def _wait_for(finished: Pointer, tasks: int) -> None:
    spins = 0
    while _read(finished) < tasks:
        spins = _relax(spins)


@inline
def _work(schedule: Pointer, thread: int, home: int) -> None:
    scratch = schedule[tables.SCRATCH] + thread * schedule[tables.SCRATCH_STRIDE]
    queues, claims = schedule[tables.QUEUES], _cells_at(schedule[tables.CLAIMS])
    for index in range(schedule[tables.CALL_COUNT]):
        row = schedule + tables.FIRST_CALL + index * tables.CALL_CELLS
        _wait_for(schedule + tables.FINISHED, row[tables.AFTER])
        done, tasks = 0, row[tables.TASKS]
        for turn in range(queues):
            queue = (home + turn) % queues
            own = share(Task(queue, queues, claims), tasks)
            claimed = claims + (index * queues + queue) * tables.CLAIM_CELLS
            # Another node's queue is most often empty, and reading its counter leaves that in everybody's cache.
            while turn == 0 or own.start + _read(claimed) < own.stop:
                task = own.start + _fetch_add(claimed, 1)
                if task >= own.stop:
                    break
                _invoke(row[tables.KERNEL], row + tables.ARGUMENTS, task, tasks, scratch)
                done += 1
        if done:
            _fetch_add(schedule + tables.FINISHED, done)


@inline
def lead(task: Task, board: Pointer, address: int) -> None:
    """Post a schedule, work on it, and return when it is done and no other thread is looking at it."""
    schedule = _cells_at(address)
    schedule[tables.FINISHED] = 0
    for index in range(schedule[tables.CALL_COUNT] * schedule[tables.QUEUES]):
        _cells_at(schedule[tables.CLAIMS])[index * tables.CLAIM_CELLS] = 0
    _publish(board + tables.THREADS, task.parts)
    _fetch_add(board + tables.STEP, 1)
    _publish(board + tables.POSTED, address)
    _work(schedule, 0, 0)
    _wait_for(schedule + tables.FINISHED, schedule[tables.TASK_COUNT])
    _publish(board + tables.POSTED, 0)
    spins = 0
    while _read(board + tables.HELPERS):
        spins = _relax(spins)


@inline
def follow(task: Task, board: Pointer, home: int) -> None:
    """Help with each schedule that is posted, and return once none has come for a while."""
    last_step, spins = -1, 0
    while spins < _SPINS_BEFORE_SLEEPING and not _read(board + tables.DISMISSED):
        spins = _relax(spins)
        is_new = _read(board + tables.POSTED) and _read(board + tables.STEP) != last_step
        if is_new and task.number < _read(board + tables.THREADS):
            # Sign in, then look again: the leader takes the schedule down, then waits for those who signed in.
            _fetch_add(board + tables.HELPERS, 1)
            address = _read(board + tables.POSTED)
            if address and task.number < _read(board + tables.THREADS):
                last_step, spins = _read(board + tables.STEP), 0
                _work(_cells_at(address), task.number, home)
            _fetch_add(board + tables.HELPERS, -1)
