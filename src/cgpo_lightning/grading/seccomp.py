"""The system calls that a program may make, as a classic BPF program. All others fail.

It has no second process, no signal to another, no connection, and no way to change a file's owner, mode or times, which
Landlock does not guard. The filter binds root too, as RLIMIT_NPROC does not.
"""

import errno
import os
import struct

MACHINES = ("x86_64", "aarch64")
Instruction = tuple[int, int, int, int]
"""An operation, the instructions that it skips if true and if false, and its operand."""

# Each call has its number on each of MACHINES, or "-" where the machine lacks it.
_ALLOWED = """read 0 63  write 1 64  close 3 57  fstat 5 80  poll 7 -  ppoll 271 73  lseek 8 62  mmap 9 222
    mprotect 10 226  munmap 11 215  brk 12 214  rt_sigaction 13 134  rt_sigprocmask 14 135  rt_sigreturn 15 139
    pread64 17 67  readv 19 65  writev 20 66  select 23 -  pselect6 270 72  sched_yield 24 124  mremap 25 216
    madvise 28 233  dup 32 23  dup2 33 -  dup3 292 24  nanosleep 35 101  getitimer 36 102  alarm 37 -  setitimer 38 103
    getpid 39 172  exit 60 93  uname 63 160  getcwd 79 17  gettimeofday 96 169  getrlimit 97 163  getrusage 98 165
    sysinfo 99 179  times 100 153  getuid 102 174  getgid 104 176  geteuid 107 175  getegid 108 177
    sigaltstack 131 132  gettid 186 178  futex 202 98  getdents64 217 61  sched_getaffinity 204 123
    restart_syscall 219 128  clock_gettime 228 113  clock_getres 229 114  exit_group 231 94  clock_nanosleep 230 115
    set_robust_list 273 99  getrandom 318 278  rseq 334 293"""
_ARCHITECTURES = (0xC000003E, 0xC00000B7)
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16  # offsets in struct seccomp_data
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _DENY = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x00050000 | errno.ENOSYS)
_CLONE_THREAD, _AT_EMPTY_PATH, _O_PATH = 0x10000, 0x1000, 0x200000


def _when(test: int, operand: int, verdict: Instruction) -> list[Instruction]:
    return [(test, 0, 1, operand), verdict]


def _one_of(*values: int) -> list[Instruction]:
    return [*(part for value in values for part in _when(_IF_EQUAL, value, _ALLOW)), _DENY]


_BY_ARGUMENT = [  # a call's numbers, the argument that decides, and the rule
    ((56, 220), 0, [*_when(_IF_ANY_BIT, _CLONE_THREAD, _ALLOW), _DENY]),  # clone: threads only
    ((262, 79), 3, [*_when(_IF_ANY_BIT, _AT_EMPTY_PATH, _ALLOW), _DENY]),  # newfstatat: the C library's fstat
    ((302, 261), 0, _one_of(0)),  # prlimit64: its own limits
    ((72, 25), 1, _one_of(0, 1, 2, 3, 1030)),  # fcntl: duplicating, and descriptor flags
    ((16, 29), 1, _one_of(0x5450, 0x5451)),  # ioctl: close-on-exec
    ((41, 198), 0, _one_of(2)),  # socket: IPv4, which it can neither connect nor bind
    (  # openat: Landlock checks every other kind, but early kernels let a reader truncate
        (257, 56),
        2,
        [
            *_when(_IF_ANY_BIT, _O_PATH, _DENY),
            *_when(_IF_ANY_BIT, 1, _ALLOW),
            *_when(_IF_ANY_BIT, os.O_TRUNC, _DENY),
            _ALLOW,
        ],
    ),
]


def syscall_filter(machine: str) -> bytes:
    column = MACHINES.index(machine)
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE_AT),
        (_IF_EQUAL, 1, 0, _ARCHITECTURES[column]),
        _DENY,
        (_LOAD, 0, 0, _NUMBER_AT),
    ]
    for number in _ALLOWED.split()[1 + column :: 3]:
        program += _when(_IF_EQUAL, int(number), _ALLOW) if number != "-" else []
    for numbers, argument, rule in _BY_ARGUMENT:
        program += [(_IF_EQUAL, 0, 1 + len(rule), numbers[column]), (_LOAD, 0, 0, _ARGUMENTS_AT + 8 * argument), *rule]
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in [*program, _DENY])
