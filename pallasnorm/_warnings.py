"""Warnings that point at the user's call, and are given once."""

import functools
import warnings
from pathlib import Path


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2, skip_file_prefixes=(str(Path(__file__).parent),))
