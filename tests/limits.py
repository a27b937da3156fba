"""A stand-in for a full disk."""

import resource
from contextlib import contextmanager


@contextmanager
def largest_file(size):
    """Make the system refuse to write a file beyond `size`, within this context."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
