"""Settings of the whole process, which a command may choose and a library may not.

`python -m medreport.startup MODULE ARGUMENTS` runs any module with them.
"""

import atexit
import gc
import os
import runpy
import sys
from contextlib import suppress
from pathlib import Path

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def quicken() -> None:
    """Call it before PyTorch is imported."""
    # Imports make a million lasting objects, which Python would search for cycles many times, and at exit.
    gc.set_threshold(100_000)
    atexit.register(_leave_the_rest)
    with suppress(OSError):
        if "[madvise]" in _HUGE_PAGES.read_text():  # then PyTorch must ask, to spare its tensors page faults
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def _leave_the_rest() -> None:
    if "triton" not in sys.modules:  # which would list its objects as leaked
        gc.freeze()


if __name__ == "__main__":
    quicken()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
