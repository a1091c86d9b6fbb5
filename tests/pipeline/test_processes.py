import sys
import threading

import psutil
import pytest
from flows import alive, wait_for

from medreport.errors import MedreportError
from pipeline.processes import CrashError, Processes, StoppedError

# As torchrun's workers do, the child leaves the process group.
SPAWNS = """
import pathlib, subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
pathlib.Path("new").write_text(str(child.pid))
pathlib.Path("new").rename("pid")
time.sleep(600)
"""


@pytest.mark.integration
def test_stopping_ends_a_child_that_left_the_process_group(tmp_path):
    processes, children = Processes(), []

    def stop():
        wait_for((tmp_path / "pid").exists)
        children.append(psutil.Process(int((tmp_path / "pid").read_text())))
        processes.stop()

    threading.Thread(target=stop).start()
    with pytest.raises(StoppedError):
        processes.run("job", [sys.executable, "-c", SPAWNS], tmp_path, {})
    assert wait_for(lambda: not alive(children), seconds=60)


@pytest.mark.integration
def test_a_traceback_reaches_the_terminal_and_not_the_error(tmp_path, capsys):
    with pytest.raises(CrashError) as error:
        Processes().run("job", [sys.executable, "-c", "{}['Jane' + ' Doe']"], tmp_path, {})
    assert "[job] KeyError: 'Jane Doe'" in capsys.readouterr().err
    assert "Jane" not in str(error.value)


@pytest.mark.integration
def test_a_mistake_is_said_once(tmp_path, capsys):
    with pytest.raises(MedreportError, match=r"^Unknown key\.$") as error:
        Processes().run("job", [sys.executable, "-c", "print('Error: Unknown key.'); exit(2)"], tmp_path, {})
    assert error.type is MedreportError
    assert capsys.readouterr().err == ""
