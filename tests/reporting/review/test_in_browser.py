import json

import pytest
from typer.testing import CliRunner

from medreport.commands.review import app
from medreport.reporting.review.sample import draw_review

pytestmark = pytest.mark.xdist_group("review")
NO_STORAGE = "Object.defineProperty(window, 'localStorage', {get() { throw new Error('denied'); }})"


@pytest.fixture
def page(runs, tmp_path):
    draw_review(*runs, tmp_path / "out", cases=3)
    return tmp_path / "out" / "review.html"


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def start(tab, name):
    tab.fill("#name", name)
    tab.keyboard.press("Enter")
    return tab


def press(tab, *keys):
    for key in keys:
        tab.keyboard.press(key)


def save(tab, download):
    return download(tab, lambda: press(tab, "d"))


def test_a_rater_who_always_prefers_a_by_keyboard_across_a_reload_is_tallied_so(
    runs, tmp_path, visit, download
):
    command("review", *runs, "--out", tmp_path / "out", "--cases", 4)
    tab = start(visit(tmp_path / "out/review.html"), "Zoë 21")
    for number in range(1, 5):
        assert tab.inner_text("#place") == f"Case {number} of 4"
        assert "<script>alert(1)</script> & {{ 7 * 7 }} <5 mm." in tab.inner_text(".reference:visible")
        press(tab, "1" if "apple" in tab.locator(".report:visible").first.inner_text() else "2")
        if number == 2:
            tab.reload()
        press(tab, "s")
    assert tab.is_visible("#finished")
    tally = json.loads(command("tally", tmp_path / "out", save(tab, download), "--json"))
    counts = {
        o["criterion"]: (o["win"], o["tie"], o["loss"]) for o in tally["outcomes"] if o["subset"] == "all"
    }
    assert counts == {"correctness": (4, 0, 0), "coverage": (0, 4, 0)}
    assert (tally["a"], tally["raters"]) == ("mixer", ["Zoë 21"])


def test_answers_can_be_changed_and_stray_keys_rate_nothing(page, visit, download, tmp_path):
    tab = start(visit(page, width=360), "Ann")
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    press(tab, "1", "1", "ArrowLeft", "ArrowDown", "2", "u", "z", "1", "z")
    tab.keyboard.down("2")
    tab.keyboard.down("2")  # held
    ratings = json.loads(save(tab, download).read_bytes())["ratings"]
    assert ratings == [{"case": 1, "correctness": "1", "coverage": "2"}, {"case": 2, "correctness": "2"}]


def test_two_raters_share_a_browser_without_seeing_each_others_answers(page, visit):
    tab = start(visit(page), "Ann")
    press(tab, "1", "2")
    for name, count in (("Bo", "0 rated"), ("ann", "1 rated")):
        tab.click("#leave")
        assert start(tab, name).inner_text("#count") == count


def test_a_browser_that_keeps_nothing_says_so_and_goes_on_from_a_saved_file(page, visit, download, tmp_path):
    tab = start(visit(page, script=NO_STORAGE), "Ann")
    assert tab.is_visible("#unkept")
    press(tab, "1", "2")
    saved = save(tab, download)
    (tmp_path / "other.json").write_text(json.dumps(json.loads(saved.read_bytes()) | {"review": "other"}))
    tab.reload()
    tab.set_input_files("#resume", tmp_path / "other.json")
    tab.wait_for_selector("#refusal")
    tab.set_input_files("#resume", saved)
    tab.wait_for_selector("#work")
    assert (tab.inner_text("#place"), tab.inner_text("#count")) == ("Case 2 of 3", "1 rated")


def test_a_page_opened_anew_asks_who_rates_and_a_file_that_differs_asks_which_to_keep(
    page, visit, download, tmp_path
):
    tab = start(visit(page), "Ann")
    press(tab, "1", "1")
    saved = save(tab, download)
    press(tab, "ArrowLeft", "2", "u", "s")
    for button, kept in (("#browser", "2"), ("#file", "1")):
        tab.goto("about:blank")
        tab.goto(page.as_uri())
        assert (tab.is_visible("#work"), tab.input_value("#name")) == (False, "")
        tab.set_input_files("#resume", saved)
        tab.click(button)
        first, second = json.loads(save(tab, download).read_bytes())["ratings"]
        assert (first["correctness"], second["correctness"]) == (kept, "same")


def test_no_answer_is_recorded_unread_or_against_identical_reports(runs, visit, download, tmp_path):
    runs[1].write_text(runs[0].read_text().replace("size 11", "size 12"))  # the other studies are alike
    draw_review(*runs, tmp_path / "out", cases=3)
    tab = start(visit(tmp_path / "out" / "review.html"), "Ann")
    assert tab.is_visible("article:visible .alike")
    press(tab, "d")
    assert tab.is_visible("#empty")
    press(tab, "1")
    tab.click("[data-criterion=coverage] [data-choice=same]")
    press(tab, "Space", "Enter")
    ratings = json.loads(save(tab, download).read_bytes())["ratings"]
    assert ratings == [{"case": 1, "correctness": "same", "coverage": "same"}]
