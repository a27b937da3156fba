"""The int64 tables that Python writes and the native scheduler reads. What changes has a cache line to itself."""

# The board: one for each team.
POSTED = 0  # the address of the schedule that is running, or zero
STEP = 1  # counts the schedules posted
THREADS = 2  # how many may work on that schedule
DISMISSED = 3  # whether the team is closed
HELPERS = 8  # the threads, besides the leader, that are looking at the schedule
BOARD_CELLS = 16

# A schedule: a header, then one row for each call.
CALL_COUNT, TASK_COUNT, SCRATCH, SCRATCH_STRIDE = range(4)
QUEUES, CLAIMS = 4, 5  # how many queues each call has, and the address of their counters
FINISHED = 8  # tasks, over all calls
FIRST_CALL = 16

# A call's row.
KERNEL, TASKS, AFTER = range(3)  # AFTER is the value of FINISHED from which the call may start
ARGUMENTS = 3
CALL_CELLS = 24

# The counters of the tasks that have been handed out: one for each queue of each call.
CLAIM_CELLS = 8
