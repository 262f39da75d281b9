"""Switches off IPC objects where the engine has not: gVisor ignores the seccomp profile and the sysctls."""

import ctypes
import errno
import os
import struct

# shmget, semget, msgget, mq_open, add_key and keyctl. gVisor runs only these machines' 64-bit calls.
_REFUSED = {"x86_64": (29, 64, 68, 240, 248, 250), "aarch64": (194, 190, 186, 180, 217, 219)}

_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000 | errno.ENOSYS
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 22, 38, 2


def refuse_ipc_objects() -> None:
    refused = _REFUSED[os.uname().machine]
    steps = [
        (_LOAD, 0, 0, 0),  # The call's number.
        *((_JUMP_IF_EQUAL, len(refused) - index, 0, number) for index, number in enumerate(refused)),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _FAIL),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or prctl(_PR_SET_SECCOMP, _MODE_FILTER, program, 0, 0):
        raise OSError(ctypes.get_errno(), "This runtime cannot switch off IPC objects")
