"""Real conditions of the operating system for tests."""

import contextlib
import ctypes
import os
import struct
import subprocess

import pytest


def _can_mount():
    return (
        os.geteuid() == 0
        and subprocess.run(["unshare", "--mount", "--net", "true"], capture_output=True).returncode == 0
    )


needs_root = pytest.mark.skipif(not _can_mount(), reason="needs the right to mount file systems and to make namespaces")


@contextlib.contextmanager
def mounted(folder, kind, options, source="none"):
    folder.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", kind, "-o", options, source, folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fail_system_calls(numbers, code):
    """Makes these calls fail with an errno, in this process and its children, as Docker's filter does."""
    load_number, jump_if_equal, give = 0x20, 0x15, 0x06
    program = [(load_number, 0, 0, 0)]
    for number in numbers:
        program += [(jump_if_equal, 0, 1, number), (give, 0, 0, 0x50000 | code)]
    program.append((give, 0, 0, 0x7FFF0000))
    instructions = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    libc = ctypes.CDLL(None, use_errno=True)
    no_new_privileges, set_seccomp = 38, 22
    assert libc.prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert libc.prctl(set_seccomp, 2, struct.pack("HP", len(program), ctypes.addressof(instructions)), 0, 0) == 0


def forbid_io_uring():
    io_uring_setup = 425
    fail_system_calls([io_uring_setup], 1)
    libc = ctypes.CDLL(None, use_errno=True)
    assert (libc.syscall(io_uring_setup, 4, ctypes.create_string_buffer(120)), ctypes.get_errno()) == (-1, 1)
