"""The two int64 tables that Python writes and the native scheduler reads. What changes has a cache line to itself."""

# The board: one for each team.
POSTED = 0  # the address of the schedule that is running, or zero
STEP = 1  # counts the schedules posted
THREADS = 2  # how many may work on that schedule
HELPERS = 8  # the threads, besides the leader, that are looking at the schedule
BOARD_CELLS = 16

# A schedule: a header, then one row for each call.
CALL_COUNT, TASK_COUNT, SCRATCH, SCRATCH_STRIDE = range(4)
FINISHED = 8  # tasks, over all calls
FIRST_CALL = 16

# A call's row.
CLAIMED = 0  # tasks handed out so far
KERNEL, TASKS, AFTER = range(8, 11)  # AFTER is the value of FINISHED from which the call may start
ARGUMENTS = 11
CALL_CELLS = 32
