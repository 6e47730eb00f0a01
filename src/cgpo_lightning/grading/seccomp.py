"""The system-call filter of the sandbox, as the classic BPF program that bubblewrap loads.

RLIMIT_NPROC does not bind root, and the other limits count for each process. So the filter allows no second process
at all, and none of the calls that hold memory outside the address space or reach into another process.
"""

import errno
import struct

MACHINES = ("x86_64", "aarch64")

# Each pair is in the order of MACHINES. None: the machine has no such call.
_AUDIT_ARCH = (0xC000003E, 0xC00000B7)
_CLONE = (56, 220)
_DENIED = {
    "fork": (57, None),
    "vfork": (58, None),
    "clone3": (435, 435),  # a filter cannot read its flags; on ENOSYS the C library makes threads with clone
    "unshare": (272, 97),
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "fallocate": (285, 47),  # it can reserve disk space past RLIMIT_FSIZE
    "io_uring_setup": (425, 425),
    "bpf": (321, 280),
    "add_key": (248, 217),  # the user's kernel key ring is inherited through every namespace
    "request_key": (249, 218),
    "keyctl": (250, 219),
}
_X32_CALLS, _CLONE_THREAD = 0x40000000, 0x10000
_NUMBER_AT, _ARCH_AT, _FIRST_ARGUMENT_AT = 0, 4, 16  # offsets in struct seccomp_data
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06


def syscall_filter(machine: str) -> bytes:
    column = MACHINES.index(machine)
    allow, deny = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x00050000 | errno.ENOSYS)
    # An instruction is (operation, instructions skipped if true, instructions skipped if false, operand).
    program = [(_LOAD, 0, 0, _ARCH_AT), (_IF_EQUAL, 1, 0, _AUDIT_ARCH[column]), deny]
    program += [(_LOAD, 0, 0, _NUMBER_AT), (_IF_ANY_BIT, 0, 1, _X32_CALLS), deny]
    for numbers in _DENIED.values():
        if (number := numbers[column]) is not None:
            program += [(_IF_EQUAL, 0, 1, number), deny]
    program += [(_IF_EQUAL, 1, 0, _CLONE[column]), allow]
    program += [(_LOAD, 0, 0, _FIRST_ARGUMENT_AT), (_IF_ANY_BIT, 1, 0, _CLONE_THREAD), deny, allow]
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in program)
