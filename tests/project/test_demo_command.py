import re
import shutil
from pathlib import Path

import pytest
from clinic import committable
from projects import ENVIRONMENT

from medreport import load
from medreport.data.studies import read_studies
from medreport.errors import MedreportError
from medreport.project.demo_command import run_demo

ROOT = Path(__file__).parents[2]


@pytest.mark.integration
def test_a_first_run_shows_a_true_example_and_leaves_a_clone_clean(cli, tmp_path):
    shutil.copy(ROOT / ".gitignore", tmp_path)
    done = cli("demo", cwd=tmp_path, env=ENVIRONMENT)
    assert done.returncode == 0, done.stderr
    assert committable(tmp_path) == set()

    project = tmp_path / "demo_project"
    shown = dict(re.findall(r"^  (\w+): +(.*)$", done.stdout.partition("validation study:")[2], re.MULTILINE))
    study = read_studies(project / "data/demo/studies.parquet").set_index("id").loc[Path(shown["Image"]).stem]
    assert (study["split"], study["normal"], study["reports"][0]) == ("val", False, shown["Reference"])
    assert load(project / shown["Model"]).generate(project / shown["Image"]) == shown["Generated"]


def test_the_demo_refuses_a_project_with_other_experiments(project):
    project.keep("constant", "baseline")
    with pytest.raises(MedreportError, match="does not train constant and grounded"):
        run_demo(project.folder)
    assert not (project.folder / "dvc.lock").exists()
