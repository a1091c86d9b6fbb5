"""Settings of the whole process, which a command may choose and a library may not."""

import atexit
import gc
import os
from contextlib import suppress
from pathlib import Path

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def tune_process() -> None:
    """Call it before PyTorch is imported."""
    # Imports make a million lasting objects, which Python would search for cycles many times, and at exit.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    with suppress(OSError):
        if "[madvise]" in _HUGE_PAGES.read_text():  # then PyTorch must ask, to spare its tensors page faults
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
