"""Tests what the app does without a browser: how it orders and names images, and which examples it offers."""

import json
import shutil
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import pandas as pd
import pytest
from trained import medreport, trained  # noqa: F401

from medreport.data.ingest import ingest
from medreport.data.source import Source
from medreport.data.studies import read_studies, write_studies
from medreport.inference.app.examples import choose_examples
from medreport.inference.app.rendering import percent
from medreport.inference.study import resolve_views
from medreport.loading import load
from medreport.training.data_origin import Origin

IU_XRAY = Origin("iu_xray", False, False, 2069, 296, seed=0, recognised="iu_xray")


def test_generate_reads_the_same_chest_in_any_order_unless_views_are_named(trained, phantoms):  # noqa: F811
    chests = [images[0] for images in phantoms[0]["images"][:2]]

    def read(*arguments):
        return json.loads(medreport("generate", trained(), *arguments, "--json"))["images"]

    assert read(*chests) == read(*chests[::-1])
    generator = load(trained())
    assert generator.explain(*chests).whole.tolist() == generator.explain(*chests[::-1]).whole.tolist()
    for order in permutations(chests):
        assert read(*order, "--view=pa", "--view=pa") == [order[0]]


def test_a_model_of_other_images_keeps_their_order_and_names_no_view(trained, phantoms):  # noqa: F811
    generator = load(trained())
    generator.reads_chests = False
    images = [generator.read_image(images[0], "image") for images in phantoms[0]["images"][:2]]
    for order in permutations(images):
        assert generator.arrange(order, ["", ""], keep_order=False) == (["", ""], [0])


def test_real_views_are_named_as_kaggle_names_them_in_any_order(trained, shared_data):  # noqa: F811
    generator = load(trained())
    table = pd.read_csv(shared_data / "iu_xray/indiana_projections.csv")
    table["path"] = [
        shared_data / "iu_xray/images" / name.replace(".png", ".jpg") for name in table["filename"]
    ]
    table = table[table["path"].map(Path.exists) & (table["uid"] % 20 == 0)]
    correct = []
    for _, study in table.groupby("uid"):
        if study["projection"].nunique() < 2:
            continue
        images = [generator.read_image(path, path.name) for path in study["path"]]
        outcomes = []
        for order in (images, images[::-1]):
            views, read = generator.arrange(order, resolve_views(order, force=True), keep_order=False)
            view_of = {image.name: view for image, view in zip(order, views, strict=True)}
            outcomes.append((view_of, order[read[0]].name))
        assert outcomes[0] == outcomes[1]
        correct += [view_of[row.path.name] == row.projection.lower() for row in study.itertuples()]
    assert len(correct) > 300
    assert sum(correct) >= 0.98 * len(correct)


def sources(origin, table):
    return [example.source for example in choose_examples(origin, table, reads_chests=True)]


def test_only_public_validation_studies_are_examples(shared_data, tmp_path):
    (raw := tmp_path / "iu_xray" / "images").mkdir(parents=True)
    for name in ("indiana_reports.csv", "indiana_projections.csv"):
        rows = pd.read_csv(shared_data / "iu_xray" / name).query("uid < 100")
        rows.to_csv(raw.parent / name, index=False)
    for image in (shared_data / "iu_xray/images").glob("*.jpg"):
        if int(image.name.partition("_")[0]) < 100:
            shutil.copy(image, raw)
    ingest(Source(str(raw.parent)), table := tmp_path / "studies.parquet")
    studies = read_studies(table)

    titles = {example.title for example in choose_examples(IU_XRAY, table, reads_chests=True)}
    assert len(titles) == 4
    assert titles <= set(studies["id"][studies["split"] == "val"])
    assert sources(replace(IU_XRAY, restricted=True), table) == ["Synthetic"] * 4
    shutil.rmtree(raw)
    assert sources(IU_XRAY, table) == ["Synthetic"] * 4


def test_a_table_that_now_holds_other_data_gives_no_examples(phantoms, tmp_path):
    write_studies(phantoms[0].drop(columns="tokens"), table := tmp_path / "studies.parquet")
    assert sources(IU_XRAY, table) == sources(None, None) == ["Synthetic"] * 4
    assert choose_examples(None, table, reads_chests=False) == []


@pytest.mark.parametrize(
    ("probability", "text"), [(0, "under 1%"), (0.01, "1%"), (0.304, "30%"), (0.99, "99%"), (1, "over 99%")]
)
def test_no_probability_is_shown_as_a_certainty(probability, text):
    assert percent(probability) == text
