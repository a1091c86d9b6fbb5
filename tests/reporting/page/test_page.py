"""The page of 21 made-up experiments, as a browser lays it out."""

import io
from dataclasses import replace

import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect
from reporting.made_up import ROWS, everything, frame, scores, studies, verdicts

from medreport.metrics.labellers import get_labeller
from medreport.reporting.data_statistics import DataStatistics
from medreport.reporting.page.cases import Cases, FindingMarker, Overlay, ShownStudy, build_case
from medreport.reporting.page.charts import learning_curves
from medreport.reporting.page.render import render_page
from medreport.reporting.scores import Dataset, choose_results
from medreport.reporting.table import Tables
from medreport.reporting.write import dataset_tables

pytestmark = pytest.mark.xdist_group("page")
MARKUP = '"><img src=x onerror=alert(1)></script>{{ 7 * 7 }}'
CONTINUED = pd.DataFrame(
    {"experiment": "jima", "seed": [0] * 3 + [1] * 3, "epoch": [0, 1, 2] * 2, "select": "bleu4"}
    | {"loss": [None, 0.5, -0.5] * 2, "validation": [0.1, 0.3, 0.2] * 2, "kept": [False, True, False] * 2}
)


def render(results, rows, histories=CONTINUED, cases=None, name="demo", papers_split=""):
    dataset = Dataset(name, name == "demo", "tiny", papers_split=papers_split, max_length=60, min_count=3)
    sources, r2gen = choose_results(results, dataset, Tables(), verdicts(results, rows))
    tables = dataset_tables(sources, r2gen, rows, DataStatistics(studies()), None, 3)
    return render_page(sources[0], rows, tables, histories, cases, digits=3)


@pytest.fixture(scope="module")
def results():
    return everything(seeds=(0, 1), splits=("test",)).query("protocol == 'strict'")


@pytest.fixture(scope="module")
def page(results, tmp_path_factory):
    rows = [*ROWS[:-1], replace(ROWS[-1], title=MARKUP, note=MARKUP)]
    whole, *parts = (Image.new("L", (8, 8), shade) for shade in (0, 100, 200))
    text = f"Mild cardiomegaly. {MARKUP}"
    study = ShownStudy(MARKUP, "abnormal", [MARKUP], [MARKUP], [whole])
    marker = FindingMarker(get_labeller("rules"), "negative")
    case = build_case(study, dict.fromkeys(rows, text), {rows[-1]: Overlay(text, whole, parts)}, marker)
    path = tmp_path_factory.mktemp("page") / "index.html"
    path.write_text(render(results, rows, cases=Cases([case], 0, 0, "rules")), encoding="utf-8")
    return path


def test_a_dot_and_a_table_cell_give_the_mean_of_the_results(page, results, visit):
    tab = visit(page)
    own = results.query("experiment == 'baseline' and metric == 'cider' and subset == 'all'")
    value, low, high = own[["value", "low", "high"]].mean()
    panel = tab.locator("#scores .panel", has_text="CIDEr")

    def middle(mark):
        box = mark.bounding_box()
        return box["x"] + box["width"] / 2

    ticks = [panel.locator("small").first, panel.locator("small").last]
    (left, right), (least, most) = map(middle, ticks), (float(tick.inner_text()) for tick in ticks)
    dot = middle(panel.locator(".row", has_text="Baseline").locator(".dot"))
    assert least + (most - least) * (dot - left) / (right - left) == pytest.approx(value, abs=0.005)

    table = tab.locator("#all_experiments table").first
    column = table.locator("thead th").all_text_contents().index("CIDEr")
    cell = table.locator("tr", has_text="Baseline").locator("th, td").nth(column)
    assert cell.inner_text() == f"{value:.3f} ± {own['value'].std():.3f}"
    assert cell.get_attribute("data-interval") == f"{low:.3f}–{high:.3f}"


def test_text_stays_text_and_a_sentence_shows_its_own_map(page, visit):
    tab = visit(page)
    assert tab.inner_text(".reference .prose") == tab.inner_text(".pair:not(.reference) h4") == MARKUP
    assert tab.inner_text(".pair .chip.invented") == "✗ Invented: Cardiomegaly"
    assert tab.evaluate("[...document.images].map(image => image.naturalWidth)") == [8, 8]
    picture = tab.locator(".pair > figure img")
    shown = [picture.get_attribute("src")]
    tab.focus("[data-heat]")
    for _ in range(3):
        shown.append(picture.get_attribute("src"))
        tab.keyboard.press("Tab")
    assert len(set(shown)) == 3
    assert shown[0] == shown[-1]


def test_nothing_overflows_a_phone_or_a_sheet_of_paper(page, visit):
    tab = visit(page, width=360)
    assert len(tab.locator("main > section").all()) == len(tab.locator("nav a").all()) == 9
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    assert tab.locator("#scores .row.model .values > :last-child").first.is_visible()
    tab.emulate_media(media="print")
    for width, sections in ((703, "section:not(#tables)"), (1030, "#tables")):  # A4 upright, and on its side
        tab.set_viewport_size({"width": width, "height": 700})
        assert max(tab.locator(sections).evaluate_all("all => all.map(each => each.scrollWidth)")) <= width


def test_the_summary_opens_with_the_papers_and_a_link_unfolds_their_table(page, visit):
    tab = visit(page)
    assert tab.inner_text("#summary p").startswith("Does Token-Mixer beat the baseline?")
    assert not tab.is_visible("#token_mixer_table4 table")
    tab.click("#summary >> text='Table IV'")
    assert tab.is_visible("#token_mixer_table4 table")


@pytest.mark.parametrize(("name", "width"), [("token_mixer_table4", 1280), ("token_mixer_table5", 360)])
def test_a_table_shows_its_main_columns_under_a_header_that_stays(page, visit, name, width):
    tab = visit(page, width=width, height=400)
    tab.click(f"#{name} > summary")
    grid = tab.locator(f"#{name} > .grid")
    titles = grid.locator("thead th:visible")
    assert {"BLEU-4", "CIDEr", "Clinical F1 macro"} <= set(titles.all_inner_texts())
    assert all(box["x"] + box["width"] <= width for box in (title.bounding_box() for title in titles.all()))
    grid.locator("tbody tr").last.evaluate("row => row.scrollIntoView({block: 'center'})")
    assert grid.locator("tbody tr").first.bounding_box()["y"] < 0 <= titles.last.bounding_box()["y"] < 60

    grid.get_by_label("Show all").check()
    assert titles.count() == grid.locator("thead th").count()
    assert tab.evaluate("document.documentElement.scrollWidth") <= width


def test_a_reload_returns_to_the_table_that_was_opened(page, visit):
    tab = visit(page)
    tab.click("#jima_table5 > summary")
    tab.reload()
    expect(tab.locator("#jima_table5 table").first).to_be_in_viewport()


def test_a_table_is_copied_and_downloaded_with_one_number_to_a_cell(page, results, visit, download):
    tab = visit(page)
    tab.evaluate("() => { navigator.clipboard.writeText = async (text) => { window.copied = text; }; }")
    tab.click("#all_experiments >> text='Copy'")
    pasted = pd.read_csv(io.StringIO(tab.evaluate("window.copied")), sep="\t", index_col="Method")
    own = results.query("experiment == 'baseline' and metric == 'cider' and subset == 'all'")["value"]
    assert pasted.loc["Baseline", ["CIDEr", "CIDEr SD"]].tolist() == [
        round(own.mean(), 3),
        round(own.std(), 3),
    ]
    file = download(tab, lambda: tab.click("#all_experiments >> text='Download CSV'"))
    pd.testing.assert_frame_equal(pd.read_csv(file, index_col="Method"), pasted)


def test_one_runs_pretraining_flattens_no_curve_and_each_part_of_a_loss_has_its_own():
    run = {"seed": 0, "epoch": range(1, 7), "select": "nll", "kept": [False] * 5 + [True], "loss": 1.0}
    baseline = run | {"experiment": "baseline", "validation": [0.9, 0.4, 0.22, 0.21, 0.2, 0.19]}
    jima = run | {"experiment": "jima", "validation": [6, 5, 0.2, 0.19, 0.18, 0.17], "loss_a": 1, "loss_b": 2}
    histories = pd.concat(map(pd.DataFrame, (baseline, jima)))
    first, second = learning_curves(histories, ROWS, "baseline")
    axis = second.charts[0].axis
    assert axis.position(0.19) - axis.position(0.17) > 20
    assert (first.parts, [part.title for part in second.parts]) == ([], ["Loss: a", "Loss: b"])


def test_a_continued_run_has_a_score_but_no_loss_at_epoch_0():
    ((score, loss),) = (each.charts for each in learning_curves(CONTINUED, ROWS, "baseline"))
    assert score.lines == [[(0, 0.1), (1, 0.3), (2, 0.2)]] * 2
    assert loss.lines == [[(1, 0.5), (2, -0.5)]] * 2
    assert score.kept == [(1, 0.3)] * 2
    assert loss.axis.contains(-0.5, 0.5)


@pytest.mark.parametrize("name", ["constant", "text_to_text", "jima"])
def test_one_score_without_intervals_makes_a_page_of_what_there_is(name):
    rows = [row for row in ROWS if row.name == name]
    html = render(frame(scores({name: 0.0})), rows, name="mine")
    assert 'id="scores"' in html
    assert ("No floor was run" in html) == ("dashed floor" not in html) == (name != "constant")
    assert [
        word for word in ('id="findings"', 'id="mixing"', "ynthetic", "nan%", "None") if word in html
    ] == []


def test_the_papers_protocol_is_shown_only_beside_published_figures():
    records = [
        each | {"protocol": name} for each in scores({"token_mixer": 0.1}) for name in ("strict", "r2gen")
    ]
    assert "(published)" in render(frame(records), ROWS[6:7], name="mine", papers_split="iu_xray")
    assert "_r2gen" not in render(frame(records), ROWS[6:7], name="iu_xray")
