import subprocess
import sys

import pytest

PLAN = """
import sys
from medreport.commands.main import main
sys.argv = ["medreport", "stage", "plan"]
try:
    main()
finally:
    print("torch" in sys.modules)
"""


@pytest.mark.integration
@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"experiments.baseline.train.epoch": 3}, "'epochs'"),
        ({"experiments.token_mixr": {}}, "'token_mixer'"),
    ],
)
def test_a_common_mistake_is_reported_before_pytorch_is_imported(project, changes, named):
    project.edit(changes)
    done = subprocess.run([sys.executable, "-c", PLAN], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "False\n")
    assert named in done.stderr
