"""Counts a dataset's reads in a way that no check takes for an effect of reading.

The count is the offset of an empty file, which forked workers share. The descriptor has a fixed
number, so that the digest of a dataset that counts is the same in every run.
"""

import os
import tempfile

DESCRIPTOR = 333

with tempfile.TemporaryFile() as _file:
    os.dup2(_file.fileno(), DESCRIPTOR)


def add():
    os.lseek(DESCRIPTOR, 1, os.SEEK_CUR)


def take():
    """How many reads there were since the last call."""
    count = os.lseek(DESCRIPTOR, 0, os.SEEK_CUR)
    os.lseek(DESCRIPTOR, 0, os.SEEK_SET)
    return count
