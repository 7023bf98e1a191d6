"""The native code that runs a program's table of calls on several threads.

A call goes from Python to `Direct` (or through ctypes), to `Run`, to `Share`, to the kernels. A job is one working
memory's run of a program. It is a list of phases, each cut into chunks of kernel calls, and all of one phase ends
before the next begins. `Run` offers the job to the process's `Worker` threads, through a mailbox for each. The caller
and the workers that accept are the job's team, and each member runs `Share`. `at.NAME` is the byte offset of a 64-bit
word in one of these tables, which Python has filled in.

The caller never waits for a worker to arrive. Each thread drains its own share of a phase and then the others', so a
worker that is late, preempted or on a little core only does less.
"""

from collections.abc import Callable
from dataclasses import dataclass

from armlet.backends.neon import layout as at
from armlet.backends.neon.kernels.base import Frame, Kernel
from armlet.backends.neon.program import FIRST_TENSOR, SCRATCH
from armlet.backends.neon.targets import Target

SPINS_BEFORE_YIELD = 2_000
SPINS_BEFORE_SLEEP = 20_000  # a few hundred microseconds: long enough to bridge two calls in a loop


@dataclass(frozen=True)
class Run(Kernel):
    """run(job): offer places in its team to the workers that are free, and work beside them."""

    computes = False

    def build(self, target: Target) -> Callable[[Frame], None]:
        from armlet.backends.neon.vector import system as s

        lock, unlock = s.external("pthread_mutex_lock"), s.external("pthread_mutex_unlock")
        signal, give_way = s.external("pthread_cond_signal"), s.external("sched_yield")

        def run(f: Frame) -> None:
            job = f.frame
            pool, team = s.read(job + at.POOL), s.read(job + at.TEAM)
            # Other calls have the CPUs that they run on: helpers would only take time from them.
            spare = s.read(pool + at.CPUS) - s.atomic_add(pool + at.ACTIVE_CALLS, 1)
            helpers, status = 0, s.read(job + at.STATUS)
            if s.read(status) | s.read(status + 16):  # not written otherwise, so that every core keeps its copy
                s.write(status, 0)
                s.write(status + 16, 0)
            if team > 1:
                s.write(job + at.DONE, 0)
                for member in range(team):
                    s.write(job + at.FIRST_MEMBER + member * at.MEMBER_BYTES + at.CLAIMED, 0)
                own_bases = s.read(job + at.FIRST_MEMBER + at.BASES)
                for worker in range(s.atomic_read(pool + at.WORKERS)):
                    mailbox = pool + at.FIRST_MAILBOX + worker * at.MAILBOX_BYTES
                    if helpers + 1 < team and helpers < spare and s.exchange_if(mailbox, at.FREE, at.RESERVED):
                        helpers += 1
                        record = job + at.FIRST_MEMBER + helpers * at.MEMBER_BYTES
                        for slot in range(FIRST_TENSOR, FIRST_TENSOR + s.read(job + at.TENSOR_COUNT)):
                            s.write(s.read(record + at.BASES) + 8 * slot, s.read(own_bases + 8 * slot))
                        s.write(record + at.MAILBOX, mailbox)
                        s.write(mailbox + at.JOB, job)
                        s.write(mailbox + at.MEMBER, helpers)
                        s.atomic_write(mailbox, at.OFFERED)
                        if s.atomic_read(mailbox + at.SLEEPING):
                            lock(mailbox + at.MUTEX, 0, 0)
                            unlock(mailbox + at.MUTEX, 0, 0)
                            signal(mailbox + at.CONDITION, 0, 0)
            s.invoke(s.read(job + at.SHARE), job, 0, 0, 0)
            for member in range(1, helpers + 1):
                mailbox = s.read(job + at.FIRST_MEMBER + member * at.MEMBER_BYTES + at.MAILBOX)
                if not s.exchange_if(mailbox, at.OFFERED, at.FREE):
                    spins = 0
                    while s.atomic_read(mailbox) != at.FINISHED:
                        spins += 1
                        s.pause() if spins < SPINS_BEFORE_YIELD else give_way(0, 0, 0)
                    s.atomic_write(mailbox, at.FREE)
            s.atomic_add(pool + at.ACTIVE_CALLS, -1)

        return run


@dataclass(frozen=True)
class Share(Kernel):
    """share(job, member): one thread's part in every phase."""

    computes = False

    def build(self, target: Target) -> Callable[[Frame], None]:
        from armlet.backends.neon.vector import system as s

        clock, give_way = s.external("clock_gettime"), s.external("sched_yield")

        def share(f: Frame) -> None:
            job, member = f.frame, f.bases
            bases = s.read(job + at.FIRST_MEMBER + member * at.MEMBER_BYTES + at.BASES)
            chunks, times, alone = s.read(job + at.CHUNKS), s.read(job + at.TIMES), s.read(job + at.TEAM) == 1
            phases, due = s.read(job + at.PHASE_COUNT), 0
            for phase in range(phases):
                if times and member == 0:
                    clock(s.read(job + at.CLOCK), times + 16 * phase, 0)
                entry = s.read(job + at.PHASES) + phase * at.PHASE_BYTES
                first_chunk, team, per_member = s.read(entry), s.read(entry + 8), s.read(entry + 16)
                finished, visited = 0, 0
                while member < team and visited < team:
                    owner, taken = member + visited - (team if member + visited >= team else 0), 0
                    if team == 1:
                        visited = 1
                    else:
                        # A member's counter only grows, so nobody has to reset it between phases.
                        counter = job + at.FIRST_MEMBER + owner * at.MEMBER_BYTES + at.CLAIMED
                        seen, start = s.atomic_read(counter), phase * at.MOST_CHUNKS
                        taken = seen - start if seen > start else 0
                        if taken >= per_member:
                            visited += 1
                            continue
                        if not s.exchange_if(counter, seen, start + taken + 1):
                            continue
                    chunk = chunks + 8 * (first_chunk + owner * per_member + taken)
                    for call in range(s.read(chunk), s.read(chunk + 8), at.CALL_BYTES):
                        s.invoke(s.read(call), s.read(call + 8), bases, s.read(call + 16), s.read(call + 24))
                    finished += 1
                if not alone:
                    if finished:
                        s.atomic_add(job + at.DONE, finished)
                    due += team * per_member
                    spins = 0
                    while (member == 0 or phase + 1 < phases) and s.atomic_read(job + at.DONE) < due:
                        spins += 1
                        s.pause() if spins < SPINS_BEFORE_YIELD else give_way(0, 0, 0)
            if times and member == 0:
                clock(s.read(job + at.CLOCK), times + 16 * phases, 0)

        return share


@dataclass(frozen=True)
class Worker(Kernel):
    """worker(mailbox): the body of a pool thread."""

    computes = False

    def build(self, target: Target) -> Callable[[Frame], None]:
        from armlet.backends.neon.vector import system as s

        lock, unlock = s.external("pthread_mutex_lock"), s.external("pthread_mutex_unlock")
        wait = s.external("pthread_cond_wait")

        def worker(f: Frame) -> None:
            mailbox, spins = f.frame, SPINS_BEFORE_SLEEP
            while mailbox:
                if s.atomic_read(mailbox) == at.OFFERED and s.exchange_if(mailbox, at.OFFERED, at.WORKING):
                    job = s.read(mailbox + at.JOB)
                    s.invoke(s.read(job + at.SHARE), job, s.read(mailbox + at.MEMBER), 0, 0)
                    s.atomic_write(mailbox, at.FINISHED)
                    spins = 0
                elif spins < SPINS_BEFORE_SLEEP:
                    spins += 1
                    s.pause()
                else:
                    lock(mailbox + at.MUTEX, 0, 0)
                    s.atomic_write(mailbox + at.SLEEPING, 1)
                    if s.atomic_read(mailbox) != at.OFFERED:
                        wait(mailbox + at.CONDITION, mailbox + at.MUTEX, 0)
                    s.atomic_write(mailbox + at.SLEEPING, 0)
                    unlock(mailbox + at.MUTEX, 0, 0)
                    spins = 0

        return worker


@dataclass(frozen=True)
class Slide(Kernel):
    """Move a window on: bytes [first, last) of its tensor are kept, and come to the start of its buffer."""

    computes = False

    def build(self, target: Target) -> Callable[[Frame], None]:
        from armlet.backends.neon.vector import system as s

        move = s.external("memmove")

        def slide(f: Frame) -> None:
            buffer = s.read(f.bases + 8 * SCRATCH) + f.offset
            if f.last > f.first:
                move(buffer, s.read(f.bases + 8 * f.slot) + f.first, f.last - f.first)
            s.write(f.bases + 8 * f.slot, buffer - f.first)

        return slide


@dataclass(frozen=True)
class Direct(Kernel):
    """A Python builtin function that checks the inputs, makes the outputs and runs a job without the GIL.

    ctypes and the same checks in Python would take longer than the smallest models do. It takes a dict of arrays,
    or the only one. It gives a dict of new arrays, or None to have Python take the ordinary way, which converts what it
    can and explains the rest. Its table has a record for each input and output: the name, the type and the shape.
    """

    computes = False

    def build(self, target: Target) -> Callable[[Frame], int]:
        from armlet.backends.neon.vector import system as s

        item, address_of = s.external("PyTuple_GetItem"), s.external("PyLong_AsVoidPtr")
        new_dict, size_of = s.external("PyDict_New"), s.external("PyDict_Size")
        get, put = s.external("PyDict_GetItem"), s.external("PyDict_SetItem")
        hold, release, call = s.external("Py_IncRef"), s.external("Py_DecRef"), s.external("PyObject_CallObject")
        leave_python, enter_python = s.external("PyEval_SaveThread"), s.external("PyEval_RestoreThread")

        def direct(f: Frame) -> int:
            table, argument = address_of(item(f.frame, 0, 0), 0, 0), f.bases
            inputs, header, tensors = s.read(table + at.INPUTS), s.read(table + at.HEADER), s.read(table + at.TENSORS)
            named = s.read(argument + header + at.OBJECT_TYPE) == s.read(table + at.DICT_TYPE)
            result = s.read(table + at.NONE)
            if (size_of(argument, 0, 0) if named else 1) != inputs or not s.exchange_if(table + at.BUSY, 0, 1):
                hold(result, 0, 0)
                return result
            # 1. Hold each input that is exactly as planned, and tell the job where its data is.
            accepted = 0
            while accepted < inputs:
                record = table + at.FIRST_RECORD + accepted * at.RECORD_BYTES
                array = get(argument, s.read(record + at.KEY), 0) if named else argument
                if array == 0 or s.read(array + header + at.OBJECT_TYPE) != s.read(table + at.ARRAY_TYPE):
                    break
                fields, rank = array + header, s.read(record + at.RANK)
                # Equal types need not be one object, so what is compared is inside them.
                given, wanted = s.read(fields + at.ARRAY_DTYPE), s.read(record + at.DESCRIPTION)
                wrong = s.read(given + header + at.DTYPE_KIND) != s.read(wanted + header + at.DTYPE_KIND)
                wrong = wrong or s.read(fields + at.ARRAY_RANK) & 0xFFFF != rank
                wrong = wrong or ~s.read(fields + at.ARRAY_FLAGS) & at.C_CONTIGUOUS_AND_ALIGNED != 0
                for axis in range(0, 0 if wrong else 8 * rank, 8):
                    wrong = wrong or s.read(s.read(fields + at.ARRAY_SHAPE) + axis) != s.read(
                        s.read(record + at.SHAPE) + axis
                    )
                if wrong:
                    break
                hold(array, 0, 0)  # another thread may empty the dict
                s.write(record + at.ARRAY, array)
                s.write(tensors + 8 * accepted, s.read(fields + at.ARRAY_DATA))
                accepted += 1
            declined = accepted < inputs
            if not declined:
                # 2. Make the outputs with `np.empty`, and tell the job where they are.
                result = new_dict(0, 0, 0)
                for tensor in range(inputs, inputs + s.read(table + at.OUTPUTS)):
                    record = table + at.FIRST_RECORD + tensor * at.RECORD_BYTES
                    array = call(s.read(table + at.EMPTY), s.read(record + at.DESCRIPTION), 0) if result else 0
                    if array and put(result, s.read(record + at.KEY), array) & 1 == 0:
                        s.write(tensors + 8 * tensor, s.read(array + header + at.ARRAY_DATA))
                    else:  # out of memory: Python's exception stands
                        release(result, 0, 0)
                        result = 0
                    release(array, 0, 0)
                if result:
                    # 3. Run, without the GIL.
                    job, thread = s.read(table + at.DIRECT_JOB), leave_python(0, 0, 0)
                    s.invoke(s.read(table + at.RUN), job, 0, 0, 0)
                    enter_python(thread, 0, 0)
                    if s.read(s.read(job + at.STATUS)):  # the ordinary way will fail too, and say why
                        release(result, 0, 0)
                        result, declined = s.read(table + at.NONE), True
            # 4. Let go of the inputs, and of the table, which serves one call at a time.
            for tensor in range(accepted):
                release(s.read(table + at.FIRST_RECORD + tensor * at.RECORD_BYTES + at.ARRAY), 0, 0)
            s.atomic_write(table + at.BUSY, 0)
            if declined:
                hold(result, 0, 0)
            return result

        return direct
