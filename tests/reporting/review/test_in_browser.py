import json

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from medreport.commands.review import app
from medreport.reporting.review.key import read_key
from medreport.reporting.review.sample import draw_review

pytestmark = pytest.mark.xdist_group("review")
NO_STORAGE = "Object.defineProperty(window, 'localStorage', {get() { throw new Error('denied'); }})"
LINE_HEIGHT = "element => parseFloat(getComputedStyle(element).lineHeight)"
# This counts every use of the storage, and holds back the browser's sign that the storage is ready.
WATCH_STORAGE = """
window.uses = 0;
for (const name of ["localStorage", "sessionStorage"]) {
  const { get } = Object.getOwnPropertyDescriptor(window, name);
  Object.defineProperty(window, name, { get: () => (uses++, get.call(window)) });
}
const listen = addEventListener.bind(window);
window.addEventListener = (type, ...rest) => ((uses += type === "storage"), listen(type, ...rest));
if (location.protocol === "file:") {
  navigator.storage.persisted = () => new Promise((resolve) => (window.becomeReady = resolve));
}
"""


@pytest.fixture
def page(runs, tmp_path):
    draw_review(*runs, tmp_path / "out", cases=3)
    return tmp_path / "out" / "review.html"


@pytest.fixture
def long_page(runs, tmp_path):
    """A review whose reports are too long for a laptop's screen."""
    for run in runs:
        run.write_text(run.read_text().replace(" sign", " sign and the heart is of normal size" * 22))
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


def saved_ratings(tab, download):
    return json.loads(save(tab, download).read_bytes())["ratings"]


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
            tab.wait_for_selector("#work")
        press(tab, "s")
    assert tab.is_visible("#finished")
    tally = json.loads(command("tally", tmp_path / "out", save(tab, download), "--json"))
    counts = {
        o["criterion"]: (o["win"], o["tie"], o["loss"]) for o in tally["outcomes"] if o["subset"] == "all"
    }
    assert counts == {"correctness": (4, 0, 0), "coverage": (0, 4, 0)}
    assert (tally["a"], tally["raters"]) == ("mixer", ["Zoë 21"])


def test_answers_can_be_changed_and_stray_keys_rate_nothing(page, visit, download):
    tab = start(visit(page, width=360), "Ann")
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    press(tab, "1", "1", "ArrowLeft", "q", "2", "u", "z", "1", "z")
    tab.keyboard.down("2")
    tab.keyboard.down("2")  # held
    ratings = saved_ratings(tab, download)
    assert ratings == [{"case": 1, "correctness": "1", "coverage": "2"}, {"case": 2, "correctness": "2"}]


def test_a_name_that_is_in_use_brings_a_question_before_any_answer_is_shown(page, visit, download):
    tab = start(visit(page), "<b>AB")
    press(tab, "1", "2")
    tab.click("#leave")
    start(tab, "<b>ab")
    assert "“<b>ab” for 1 case. Are they yours?" in tab.inner_text("#owner")
    press(tab, "Enter")  # A second press, out of habit, only cancels.
    assert (tab.is_visible("#owner"), tab.is_visible("#work")) == (False, False)

    start(tab, "<b>ab").click("#not-mine")
    assert "Type another name" in tab.inner_text("#rename")
    assert start(tab, "Al Brown").inner_text("#count") == "0 rated"
    press(tab, "s")
    tab.click("#leave")
    start(tab, "<b>ab").click("#mine")
    assert saved_ratings(tab, download) == [{"case": 1, "correctness": "1", "coverage": "2"}]


def test_a_file_is_not_mixed_unasked_with_the_answers_of_a_namesake(page, visit, download, tmp_path):
    tab = start(visit(page), "AB")
    press(tab, "1", "2")
    own, brought = save(tab, download), [{"case": 3, "correctness": "same", "coverage": "2"}]
    (tmp_path / "namesake.json").write_text(json.dumps(json.loads(own.read_bytes()) | {"ratings": brought}))
    tab.click("#leave")
    tab.set_input_files("#resume", tmp_path / "namesake.json")
    tab.click("#not-mine")
    assert saved_ratings(start(tab, "Al Brown"), download) == brought

    tab.click("#leave")
    tab.set_input_files("#resume", own)  # It holds all that the browser holds, so nothing is asked.
    tab.wait_for_selector("#work")
    assert saved_ratings(tab, download) == [{"case": 1, "correctness": "1", "coverage": "2"}]


def test_answers_that_a_released_page_left_in_the_browser_open_whole(page, visit, download):
    stored = {"at": 1, "answers": {"1": {"correctness": "2", "coverage": "same"}, "2": {"correctness": "1"}}}
    key = f"medreport-review/{read_key(page.parent).review}/rater/zoë"
    tab = visit(page)
    tab.evaluate("([key, text]) => localStorage.setItem(key, text)", [key, json.dumps(stored)])
    start(tab, "Zoë").click("#mine")
    assert tab.inner_text("#place") == "Case 2 of 3"
    assert saved_ratings(tab, download) == [{"case": int(n)} | each for n, each in stored["answers"].items()]


def test_a_loading_page_leaves_the_storage_alone_until_the_browser_is_ready(page, visit):
    """A page that is too early can get an empty storage from Chromium, and so lose its answers."""
    tab = visit(page, script=WATCH_STORAGE)
    assert tab.evaluate("uses") == 0
    press(start(tab, "Ann"), "1", "2")
    tab.reload()
    assert tab.evaluate("uses") == 0
    tab.evaluate("becomeReady()")
    tab.wait_for_selector("#work")
    assert (tab.inner_text("#place"), tab.inner_text("#count")) == ("Case 2 of 3", "1 rated")

    other = start(visit(page), "Ann")
    other.click("#mine")
    press(other, "s", "s")
    expect(tab.locator("#count")).to_have_text("2 rated")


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


def test_a_page_opened_anew_asks_who_rates_and_a_file_that_differs_asks_which_to_keep(page, visit, download):
    tab = start(visit(page, width=1366, height=650), "Ann")
    press(tab, "1", "1")
    saved = save(tab, download)
    press(tab, "ArrowLeft", "2", "u", "s")
    for button, kept in (("#browser", "2"), ("#file", "1")):
        tab.goto("about:blank")
        tab.goto(page.as_uri())
        assert (tab.is_visible("#work"), tab.input_value("#name")) == (False, "")
        tab.set_input_files("#resume", saved)
        expect(tab.locator("#owner button:visible")).to_have_count(4)
        for choice in tab.locator("#owner button:visible").all():
            expect(choice).to_be_in_viewport(ratio=1)
        tab.click(button)
        first, second = saved_ratings(tab, download)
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
    ratings = saved_ratings(tab, download)
    assert ratings == [{"case": 1, "correctness": "same", "coverage": "same"}]


def test_the_down_arrow_scrolls_to_hidden_text_and_leaves_the_answers_in_order(long_page, visit, download):
    tab = start(visit(long_page, width=1366, height=650), "Ann")
    assert tab.is_visible("#more")
    press(tab, *["ArrowDown"] * 15)
    expect(tab.locator("#more")).to_be_hidden()
    report = tab.locator(".report:visible p").first.bounding_box()
    assert report["y"] + report["height"] <= tab.locator("footer").bounding_box()["y"]
    press(tab, "1", "2")
    assert saved_ratings(tab, download) == [{"case": 1, "correctness": "1", "coverage": "2"}]


def test_an_enlarged_image_is_much_larger_and_can_be_zoomed_and_panned(page, visit):
    tab = start(visit(page, width=1366, height=900), "Ann")
    small, large = tab.locator("article:visible img"), tab.locator("#stage img")
    small.click()
    opened = large.bounding_box()
    assert opened["height"] >= 1.49 * small.bounding_box()["height"]
    press(tab, "+", "+")
    zoomed = large.bounding_box()
    assert zoomed["width"] == pytest.approx(2.25 * opened["width"], abs=1)

    tab.mouse.move(600, 300)
    tab.mouse.down()
    tab.mouse.move(700, 350)
    tab.mouse.up()
    press(tab, "ArrowDown")
    moved = large.bounding_box()
    assert (moved["x"] - zoomed["x"], moved["y"] - zoomed["y"]) == pytest.approx((100, 50 - 80), abs=1)

    shown_zoom = tab.inner_text("#zoom")
    tab.mouse.wheel(0, -100)
    expect(tab.locator("#zoom")).not_to_have_text(shown_zoom)
    wheeled = large.bounding_box()
    assert wheeled["width"] > 1.2 * moved["width"]
    under_pointer = [(700 - box["x"]) / box["width"] for box in (moved, wheeled)]
    assert under_pointer[1] == pytest.approx(under_pointer[0], abs=0.002)

    tab.click("#fit")
    expect(large).to_be_in_viewport(ratio=0.99)
    tab.click("#close")
    assert (tab.is_visible("#viewer"), tab.inner_text("#place")) == (False, "Case 1 of 3")


def test_reports_have_readable_lines_on_a_tablet_and_on_a_phone(long_page, visit):
    tab = start(visit(long_page), "Ann")
    for width, height in ((820, 1100), (1101, 800), (701, 1000), (360, 740)):
        tab.set_viewport_size({"width": width, "height": height})
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        report = tab.locator(".report:visible p").first
        lines = report.bounding_box()["height"] / report.evaluate(LINE_HEIGHT)
        assert len(report.inner_text().split()) / lines >= 4
        assert tab.locator(".question p").last.bounding_box()["height"] <= 2 * report.evaluate(LINE_HEIGHT)
