"""A folder as a mapping: bytes are a file, text is a link's target, and None is a folder."""

import os
from pathlib import Path
from typing import NamedTuple


class Executable(NamedTuple):
    content: bytes


ODD_TREE = {
    "binary": bytes(range(256)) * 5000,
    "empty file": b"",
    "empty folder": None,
    "run.sh": Executable(b"#!/bin/sh\necho ran\n"),
    ".hidden": b"hidden",
    "d": None,
    "d/é 日本 \n\t\\ '\"*$-": b"odd name",
    "d/not utf-8 \udcff": b"odder name",
    "d/" + "n" * 255: b"long name",
    "d/link": "../binary",
    "dangling": "nothing",
}


def make_tree(root, tree):
    root.mkdir(exist_ok=True)
    for name, value in tree.items():
        if value is None:
            (root / name).mkdir()
        elif isinstance(value, str):
            (root / name).symlink_to(value)
        elif isinstance(value, Executable):
            (root / name).write_bytes(value.content)
            (root / name).chmod(0o755)
        else:
            (root / name).write_bytes(value)
    return root


def read_tree(root):
    paths = [Path(top, name) for top, folders, files in os.walk(root) for name in folders + files]
    return {str(path.relative_to(root)): _read(path) for path in paths}


def _read(path):
    if path.is_symlink():
        return str(path.readlink())
    if path.is_dir():
        return None
    return Executable(path.read_bytes()) if path.stat().st_mode & 0o100 else path.read_bytes()
