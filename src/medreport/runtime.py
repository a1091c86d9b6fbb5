"""Settings of the whole process, which a command may choose and a library may not.

`python -m medreport.runtime MODULE ARGUMENTS` runs any module after `tune_process`. `bootstrap.py` runs this
file before anything is installed, so it imports only the standard library.
"""

import atexit
import gc
import os
import runpy
import sys
from contextlib import suppress
from pathlib import Path

TELEMETRY_OFF = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}
MEETING_VARIABLE = "MEDREPORT_MEETING"  # The machines of one run find each other by this name.
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def disable_telemetry() -> None:
    """Switches off the usage reports of DVC, MLflow, Prefect and the hub, unless they are set."""
    for name, value in TELEMETRY_OFF.items():
        os.environ.setdefault(name, value)


def tune_process() -> None:
    """Tunes the garbage collector and the memory allocator for speed. Call it before PyTorch is imported."""
    # Imports make a million lasting objects, which Python would search for cycles many times, and at exit.
    gc.set_threshold(100_000)
    atexit.register(_skip_final_collection)
    with suppress(OSError):
        if "[madvise]" in _HUGE_PAGES.read_text():  # PyTorch must then ask for huge pages to get them.
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def path_with_python() -> str:
    """Returns a PATH that finds this Python's programs first, whether or not its environment is activated."""
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])


def usable_cores() -> int:
    """Returns the number of cores that this process may run on, which a scheduler may have limited."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _skip_final_collection() -> None:
    """Spares the process a last garbage collection at exit."""
    if "triton" not in sys.modules:  # Triton would list its objects as leaked.
        gc.freeze()


if __name__ == "__main__":
    tune_process()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
