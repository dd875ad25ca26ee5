"""Argument types that several commands share."""

import argparse
import os
from pathlib import Path


def word(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def count(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, got {text!r}")
    return int(text)


def new_file(text: str) -> Path:
    """Check the path before the command runs, so that its result is not lost."""
    path = Path(text)
    if path.is_dir() or not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: name a file in a writable folder")
    return path
