import base64
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.decomposition import PCA
from trained import medreport, trained  # noqa: F401

from medreport.data.demo import draw_phantom, sample_findings
from medreport.errors import MedreportError
from medreport.loading import load
from medreport.nn import ood as spread
from medreport.notices import UNFAMILIAR
from medreport.tracking import served


def test_the_distance_is_that_of_probabilistic_pca_and_spares_validation():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(900, 80)) @ rng.normal(size=(80, 80))
    training, validation = rows[:600], rows[600:]
    ours = spread.OodDetector.fit(*(torch.tensor(each).float() for each in (training, validation)))
    theirs = PCA(spread.AXES, svd_solver="full").fit(training)
    offsets = validation - theirs.mean_
    expected = np.sqrt((offsets @ theirs.get_precision() * offsets).sum(1))
    found = ours.distances(torch.tensor(validation).float())
    np.testing.assert_allclose(found * ours.limit, expected, rtol=2e-3)
    assert (found * spread.MARGIN > 1.0001).float().mean() <= 0.01


def test_few_new_phantoms_are_unfamiliar(trained):  # noqa: F811
    generator = load(trained("constant"))
    chances = map(np.random.default_rng, range(1000, 1100))
    assert (
        sum(len(generator.report(draw_phantom(sample_findings(rng), rng)).unfamiliar) for rng in chances) <= 2
    )


def test_a_chest_from_elsewhere_gets_its_report_and_a_warning_in_every_output(trained, phantoms, tmp_path):  # noqa: F811
    model, chest, bright = trained(), phantoms[0]["images"][0][0], tmp_path / "bright.png"
    Image.open(chest).point(lambda level: round(255 * (level / 255) ** 0.5)).save(bright)
    views = ["--view", "lateral", "--view", "pa"]
    entry = json.loads(medreport("generate", model, chest, bright, *views, "--json", status=3))
    assert entry["report"]
    assert (entry["problem"], entry["unfamiliar"]) == (f"{bright}: {UNFAMILIAR}", [str(bright)])
    assert load(model).report(chest, bright, views=["lateral", "pa"]).unfamiliar == [1]

    (tmp_path / "list.csv").write_text(f"id,image\na,{chest}\nb,{bright}\n")
    medreport("generate", model, tmp_path / "list.csv", "--out", tmp_path / "out.csv", status=3)
    assert list(pd.read_csv(tmp_path / "out.csv")["problem"].notna()) == [False, True]

    both = [base64.b64encode(Path(path).read_bytes()).decode() for path in (chest, bright)]
    request = pd.DataFrame({"images": [both, both], "views": [["pa", "lateral"], ["lateral", "pa"]]})
    assert list(served._load_pyfunc(model).predict(request)["problem"]) == ["", f"image 2: {UNFAMILIAR}"]


def test_a_model_without_a_spread_writes_the_same_and_a_damaged_one_is_named(trained, phantoms, tmp_path):  # noqa: F811
    old, chest = shutil.copytree(trained(), tmp_path / "old"), phantoms[0]["images"][0][0]
    (old / spread.FILE).unlink()
    assert load(old).generate(chest) == load(trained()).generate(chest)
    (old / spread.FILE).write_text("cut short")
    with pytest.raises(MedreportError, match=f"Cannot read .*{spread.FILE}"):
        load(old)
