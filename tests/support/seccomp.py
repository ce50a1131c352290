"""Installs a real seccomp filter in the calling process, as systemd's SystemCallFilter does."""

import ctypes
import errno
import platform
import struct

KILL, REFUSE = 0x80000000, 0x00050000 | errno.EPERM
NUMBERS = {
    "x86_64": {"sched_setscheduler": 144, "sched_getscheduler": 145, "memfd_create": 319},
    "aarch64": {"sched_setscheduler": 119, "sched_getscheduler": 120, "memfd_create": 279},
}.get(platform.machine())

_LOAD, _JUMP_IF_EQUAL, _RETURN, _ALLOW = 0x20, 0x15, 0x06, 0x7FFF0000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _FILTER = 22, 38, 2


def forbid(action, *names):
    program = [(_LOAD, 0, 0, 0)]
    for name in names:
        program += [(_JUMP_IF_EQUAL, 0, 1, NUMBERS[name]), (_RETURN, 0, 0, action)]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
    assert prctl(_PR_SET_SECCOMP, _FILTER, header, 0, 0) == 0
