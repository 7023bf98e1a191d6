"""The tables that Python writes and the native launcher reads. Each name is the byte offset of a 64-bit word."""

LINE = 128
"""Words that different threads write lie this far apart: some cores fetch cache lines in pairs."""

# A program's words start with its status: a step's report of failure, the value at fault, and `context.FALL_BACK`.
FIRST_STEP = LINE
# A step. FRAME is an offset in the words. Its tasks may be divided at multiples of GRAIN, and a chunk should have
# FEWEST grains. A step with a JUMP runs alone, and goes on that many bytes away if its kernel gives anything but zero.
KERNEL, FRAME, TASKS, GRAIN, FEWEST, CYCLES, JUMP = range(0, 56, 8)
STEP_BYTES = 56
# A link of a chain. They follow its frame. NEEDS is an address as a frame has them, and the other two are offsets.
LINK_STEP, NEEDS, TASKS_PER_ROW, ROW_BYTES, WINDOW = range(0, 40, 8)
LINK_BYTES = 40
# An instruction that works out sizes is four 32-bit numbers: one of these, where its result goes, and two registers.
STORE, ADD, MULTIPLY, DIVIDE, MIN, MAX = range(6)

# A job: one working memory's run of a program.
WORDS, THREADS, POOL, SHARE, TIMES, CLOCK, SLOTS, CYCLES_PER_MEMBER, CYCLES_PER_CHUNK, BLOCK = range(0, 80, 8)
RESUME, PAUSE_AFTER, BIG_MEMBERS, LITTLE_CHUNKS, NOW = range(80, 120, 8)
DONE = LINE
FIRST_MEMBER = 2 * LINE
# A member of the team of threads that runs a job.
CLAIMED, BASES, MAILBOX, IS_LITTLE = 0, LINE, LINE + 8, LINE + 16
MEMBER_BYTES = 2 * LINE
MOST_CHUNKS_PER_MEMBER = 4
MOST_CHUNKS_WITH_LITTLE = 32

# The process's pool of workers. Those after the first BIG_WORKERS are on little cores, SLOWNESS times slower at most.
ACTIVE_CALLS, WORKERS, CPUS, BIG_WORKERS, SLOWNESS = range(0, 40, 8)
FIRST_MAILBOX = LINE
# A worker's mailbox.
STATE, JOB, MEMBER, SLEEPING = range(0, 32, 8)
MUTEX, CONDITION = LINE, 2 * LINE
MAILBOX_BYTES = 3 * LINE
FREE, RESERVED, OFFERED, WORKING, FINISHED = range(5)

# A direct call from Python, followed by a record for each input and then each output.
BUSY, RUN, DIRECT_JOB, TENSORS, INPUTS, OUTPUTS, DICT_TYPE, ARRAY_TYPE, EMPTY, NONE, HEADER = range(0, 88, 8)
FIRST_RECORD = 96
KEY, ARRAY, DESCRIPTION, RANK, SHAPE = range(0, 40, 8)
RECORD_BYTES = 40

# Python's and NumPy's own objects, from the end of the object header. `launch.direct` checks these before any use.
OBJECT_TYPE = -8
ARRAY_DATA, ARRAY_RANK, ARRAY_SHAPE, ARRAY_DTYPE, ARRAY_FLAGS = 0, 8, 16, 40, 48
DTYPE_KIND = 8
"""This word holds a type's kind, byte order and number."""
C_CONTIGUOUS_AND_ALIGNED = 0x101
