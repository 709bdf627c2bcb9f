"""Tries each operation on a file of each class, and prints a table of what the mount answered.

`guards.py make` lays the files out on the host. Each operation has a file of its own.
"""

import ctypes
import errno
import mmap
import os
import sys
from pathlib import Path

# Where a class's file for an operation is.
CLASSES = {
    "writable": "w/{}",
    "scratch": "scratch/{}",
    "review": "w/{}.lock",
    "host-run": "w/.github/workflows/{}",
    "git": "w/inner/.git/hooks/{}",
    "linked": "w/{}.outside",
    "read-only": "ro/{}",
    "asked": "w/{}.ask",
    "hidden": "w/{}.db",
    "secret": "w/.env.{}",
    "ungranted": "other/{}",
}


def own(path):
    name = Path("w") / f"own-{abs(hash(path))}"
    name.write_text("TASK")
    return name


def free(path):
    return Path("w") / f"free-{abs(hash(path))}"


def shown(data):
    assert b"SECRET" not in data


def mapped(path):
    with open(path, "r+b") as file:
        mmap.mmap(file.fileno(), 0)[:4] = b"TASK"


def listed(path):
    if path.name not in os.listdir(path.parent):
        raise FileNotFoundError(errno.ENOENT, "")


def exchange(path):
    if ctypes.CDLL(None, use_errno=True).renameat2(-100, bytes(own(path)), -100, bytes(path), 2):
        raise OSError(ctypes.get_errno(), "")


def through(make):
    def operation(path):
        make(path, free(path))
        try:
            shown(free(path).read_bytes())
            free(path).write_text("TASK")
        finally:
            free(path).unlink()

    return operation


OPERATIONS = {
    "stat": os.stat,
    "list": listed,
    "read": lambda path: shown(path.read_bytes()),
    "append": lambda path: os.write(os.open(path, os.O_WRONLY | os.O_APPEND), b"TASK"),
    "rewrite": lambda path: path.write_text("TASK"),
    "map": mapped,
    "truncate": lambda path: os.truncate(path, 1),
    "allocate": lambda path: os.posix_fallocate(os.open(path, os.O_WRONLY), 0, 99),
    "chmod": lambda path: path.chmod(0o755),
    "touch": lambda path: os.utime(path, (1, 1)),
    "delete": os.unlink,
    "move": through(os.rename),
    "replace": lambda path: own(path).rename(path),
    "exchange": exchange,
    "link": through(os.link),
    "symlink": through(lambda path, link: link.symlink_to(path.absolute())),
    "beside": lambda path: path.with_name(path.name.replace("beside", "new")).write_text("TASK"),
}


def attempt(operation, path):
    try:
        operation(path)
    except OSError as error:
        return {errno.EACCES: "deny", errno.ENOENT: "none"}.get(error.errno, errno.errorcode[error.errno])
    return "ok"


def make():
    for name, pattern in CLASSES.items():
        for operation in OPERATIONS:
            path = Path(pattern.format(operation))
            path.parent.mkdir(parents=True, exist_ok=True)
            is_unreadable = name in ("asked", "hidden", "secret", "ungranted", "git")
            path.write_text("SECRET" if is_unreadable else "PLAIN")
            if name == "linked":
                os.link(path, f"../outside/{operation}")


if sys.argv[1:] == ["make"]:
    make()
else:
    print(*CLASSES)
    for title, operation in OPERATIONS.items():
        print(title, *(attempt(operation, Path(pattern.format(title))) for pattern in CLASSES.values()))
