"""The tables that Python writes and the native launcher reads. Each name is the byte offset of a 64-bit word."""

LINE = 128
"""Words that different threads write lie this far apart: some cores fetch cache lines in pairs."""

# A job: one working memory's run of a program.
PHASES, PHASE_COUNT, CHUNKS, TEAM, POOL, SHARE, TIMES, CLOCK, TENSOR_COUNT, STATUS = range(0, 80, 8)
DONE = LINE
FIRST_MEMBER = 2 * LINE
# A member of the team of threads that runs a job.
CLAIMED, BASES, MAILBOX = 0, LINE, LINE + 8
MEMBER_BYTES = 2 * LINE
# A phase is (first chunk, team size, chunks for each member). Chunk i is the calls from CHUNKS[i] up to CHUNKS[i + 1].
PHASE_BYTES = 24
MOST_CHUNKS = 1 << 16
# A call is (function, frame, first task, last task).
CALL_BYTES = 32

# The process's pool of workers.
ACTIVE_CALLS, WORKERS, CPUS = range(0, 24, 8)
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
