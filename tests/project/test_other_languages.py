import json
from pathlib import Path

import pandas as pd
import pytest
from projects import Project

import medreport
from medreport.data.demo import write_demo
from medreport.project.in_process import run_pipeline

pytestmark = pytest.mark.integration
REPORTS = ["甲状腺大小正常，回声均匀。", "左叶可见结节，大小约_2DS_。", "峡部厚_SCM_，气管居中。"]
PAIRS = "import re\n\n\ndef split(text):\n    return re.findall('..?', text)\n"


def test_a_users_splitter_serves_the_whole_pipeline_and_is_watched(tmp_path, monkeypatch):
    write_demo(tmp_path / "raw", 30)
    images = sorted((tmp_path / "raw").rglob("*.png"))[:30]
    table = pd.DataFrame({"image": images, "report": [f"<p>{REPORTS[n % 3]}</p>" for n in range(30)]})
    table.to_csv(tmp_path / "chinese.csv", index=False)
    project = Project(tmp_path / "project")
    project.keep("constant")
    source = {"path": str(tmp_path / "chinese.csv"), "labeller": "none", "words": "mine.py:split"}
    project.edit({"dataset": "thyroid", "datasets.thyroid": source})
    monkeypatch.chdir(project.folder)
    Path("mine.py").write_text(PAIRS)
    run_pipeline(until="page")

    predictions = pd.read_parquet("data/thyroid/predictions/constant/0/test.parquet")
    assert set(predictions["prediction"]) < set(REPORTS)
    results = pd.read_csv("reports/thyroid/results.csv").query("split == 'test' and protocol == 'strict'")
    bleu = results.query("metric == 'bleu1' and subset == 'all'").iloc[0]
    alone = medreport.score(predictions, metrics="bleu", words="mine.py:split")
    assert bleu["value"] == pytest.approx(alone["bleu1"])
    assert "|words:split-" in bleu["signature"]
    assert "|removed:html|" in bleu["signature"]
    assert "meteor" not in set(results["metric"])
    assert "METEOR is left out" in Path("reports/thyroid/tables/all_experiments.md").read_text(
        encoding="utf-8"
    )

    plan = Path("data/thyroid/plan/vocab.json")
    before = json.loads(plan.read_text())
    Path("mine.py").write_text(PAIRS.replace("..?", "."))
    run_pipeline(until="fetch")
    assert json.loads(plan.read_text())["splitter"] != before["splitter"]
