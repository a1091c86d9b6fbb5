"""Tests `medreport app` in a real browser. The tests share one server, since it takes seconds to start."""

import re
import shutil
import signal
from contextlib import contextmanager
from http.client import HTTPConnection
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import requests
from flows import Command, free_port
from layouts import write_dicom
from PIL import Image
from playwright.sync_api import expect

import medreport
from medreport.inference.app.rendering import percent
from medreport.notices import NOTICE, PROBABILITY_NOTICE

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("app")]

PORTRAIT = files("matplotlib") / "mpl-data/sample_data/grace_hopper.jpg"


@contextmanager
def running(model_folder, scratch, port):
    """Serves a model with `scratch` as its temporary folder, and checks that it stops cleanly."""
    arguments = "-m", "medreport", "app", model_folder, "--port", port
    with Command(scratch, *arguments, TMPDIR=str(scratch)) as command:
        address = f"http://127.0.0.1:{port}"
        command.until(address)
        yield SimpleNamespace(address=address, port=port, scratch=scratch, pid=command.process.pid)
        command.end(signal.SIGTERM)
    assert "Traceback" not in command.output


@pytest.fixture(scope="module")
def model(phantoms, tmp_path_factory):
    folder = tmp_path_factory.mktemp("app-model")
    studies = phantoms[0].drop(columns="tokens")
    studies["indication"] = np.where(studies["normal"], "routine", "short of breath")
    settings = {"context": ["indication"]}
    return medreport.train(
        "grounded", studies, folder / "model", size="tiny", settings=settings, cache=folder
    )


@pytest.fixture(scope="module")
def app(model, tmp_path_factory):
    with running(model.folder, tmp_path_factory.mktemp("app-scratch"), free_port()) as server:
        yield server


@pytest.fixture
def tab(chromium, app):
    """The open page, which must raise no error and ask no other server for anything."""
    expect.set_options(timeout=60_000)
    asked, errors = [], []
    with chromium.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(app.address)
        yield page
    assert errors == []
    assert [url for url in asked if not url.startswith(("http://127.0.0.1:", "data:"))] == []


@pytest.fixture
def chests(phantoms):
    """Phantoms that have a finding."""
    studies = phantoms[0]
    return [Path(images[0]) for images in studies["images"][~studies["normal"]]]


@pytest.fixture
def pair(chests, tmp_path):
    """A frontal image and a lopsided one that passes for a lateral, in a folder of their own."""
    (folder := tmp_path / "study").mkdir()
    Image.open(chests[1]).crop((0, 0, 72, 128)).save(folder / "a.png")
    return Path(shutil.copy(chests[0], folder / "b.png")), folder / "a.png"


def drop(tab, *paths):
    """Drops files or folders on the page, as from a file manager, and waits for the answer."""
    session = tab.context.new_cdp_session(tab)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    tab.locator("#result").evaluate("result => result.replaceChildren()")
    for step in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": step, "x": 100, "y": 100, "data": data})
    expect(tab.locator("#result > *, #studies > *").first).to_be_visible()


def shown_probabilities(report):
    return [percent(probability) for probability in sorted(report.findings.values(), reverse=True)]


def test_an_example_is_called_synthetic_and_gets_a_report(tab):
    expect(tab.get_by_text("no diagnosis")).to_be_visible()
    expect(tab.locator("#examples .note")).to_have_text(["Synthetic"] * 4)
    tab.get_by_role("button", name="Left effusion").click()
    expect(tab.locator("#report")).to_be_in_viewport()
    expect(tab.locator("#truth")).to_contain_text(re.compile("synthetic phantom.*large left effusion"))


def test_either_order_gives_one_report_whose_views_can_be_corrected(tab, model, pair):
    frontal, lateral = pair
    for order in (pair, pair[::-1]):
        drop(tab, *order)
        expect(tab.locator("#findings td:last-child")).to_have_text(
            shown_probabilities(model.report(frontal))
        )
        expect(tab.get_by_label(f"View of {frontal.name}")).to_have_value("frontal")
        expect(tab.get_by_label(f"View of {lateral.name}")).to_have_value("lateral")
        expect(tab.locator("#maps .view")).to_have_text(["Frontal"] * len(model.explain(frontal).sentences))

    tab.get_by_label(f"View of {frontal.name}").select_option("lateral")
    expect(tab.locator("#result")).to_contain_text("only lateral images")
    expect(tab.locator("#maps .view").first).to_have_text("Lateral")
    tab.get_by_label(f"View of {lateral.name}").select_option("frontal")
    corrected = shown_probabilities(model.report(frontal, lateral, views=["lateral", "frontal"]))
    assert corrected != shown_probabilities(model.report(frontal))
    expect(tab.locator("#findings td:last-child")).to_have_text(corrected)


def test_an_indication_serves_one_study_only(tab, model, chests):
    def probabilities(chest, indication):
        return shown_probabilities(model.report(chest, context={"indication": indication}))

    assert probabilities(chests[0], "short of breath") != probabilities(chests[0], "")
    shown = tab.locator("#findings td:last-child")
    tab.get_by_label("Indication for the next study").fill("short of breath")
    drop(tab, chests[0])
    expect(shown).to_have_text(probabilities(chests[0], "short of breath"))
    expect(tab.get_by_label("Indication for the next study")).to_have_value("")

    tab.get_by_label("Indication of this study").fill('"><b>routine</b>')
    tab.get_by_role("button", name="Write again").click()
    expect(tab.locator("#inputs")).to_contain_text('"><b>routine</b>')

    drop(tab, chests[1])
    expect(shown).to_have_text(probabilities(chests[1], ""))
    expect(tab.locator("#inputs")).to_contain_text("None was given")
    expect(tab.get_by_label("Indication of this study")).to_have_value("")


def test_a_stopped_app_clears_the_report_and_a_restarted_one_names_its_model(tab, model, chests, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    port, other_model = free_port(), shutil.copytree(model.folder, tmp_path / "other-model")
    with running(model.folder, scratch, port) as first:
        tab.goto(first.address)
        drop(tab, chests[0])
        expect(tab.locator("#inputs")).to_contain_text(str(model.folder))
    tab.set_input_files("#files", chests[1])
    expect(tab.get_by_role("alert")).to_contain_text("The upload failed")
    expect(tab.locator("#result")).to_contain_text(chests[1].name)
    assert tab.locator("#report").count() == 0
    with running(other_model, scratch, port):
        tab.get_by_role("button", name="Try again").click()
        expect(tab.locator("#inputs")).to_contain_text(str(other_model))
        expect(tab.locator("#inputs")).to_contain_text(chests[1].name)
        expect(tab.locator("#model")).to_contain_text(str(other_model))


def test_a_folder_is_read_and_its_several_studies_are_offered(tab, app, model, pair, chests, tmp_path):
    folder = pair[0].parent
    (folder / "notes.txt").write_text("no image")
    drop(tab, folder)
    expect(tab.locator("#report")).to_have_text(model.generate(*pair))
    expect(tab.locator("#images select")).to_have_count(2)

    shutil.copy(chests[2], tmp_path / "<b>loose.png")
    tab.get_by_label("Indication for the next study").fill("short of breath")
    tab.set_input_files("#folder", tmp_path)
    expect(tab.locator("#studies button")).to_have_count(2)
    assert tab.locator("#report").count() == 0
    tab.get_by_role("button", name="<b>loose").click()
    report = model.generate(chests[2], context={"indication": "short of breath"})
    expect(tab.locator("#report")).to_have_text(report)
    expect(tab.locator("#inputs")).to_contain_text("<b>loose.png")
    expect(tab.locator("#inputs")).to_contain_text("short of breath")

    for image in pair:
        image.unlink()
    drop(tab, folder)
    expect(tab.get_by_role("alert")).to_contain_text("The folder holds no images")
    assert not list(app.scratch.glob("medreport-*"))


def test_a_refused_study_replaces_the_report_and_only_some_can_be_forced(tab, app, model, chests, tmp_path):
    pixels = np.asarray(Image.open(chests[0]), np.uint16) * 16
    write_dicom(dicom := tmp_path / "chest & co.dcm", pixels, PatientID="1")
    write_dicom(other := tmp_path / "other.dcm", pixels, PatientID="2")
    (tmp_path / "notes.txt").write_text("no image")
    force = tab.get_by_role("button", name="Write a report anyway")

    drop(tab, PORTRAIT)
    force.click()
    expect(tab.get_by_role("alert")).to_contain_text("is unlike the images")
    assert tab.locator("#report").count() == 1

    for refused, words, forceable in [
        ([PORTRAIT], "not a chest radiograph", True),
        (chests[:3], "look like several studies", True),
        (chests[:9], "up to 8 images", False),
        ([dicom, other], "different patients", False),
        ([tmp_path / "notes.txt"], "Cannot use notes.txt", False),
    ]:
        tab.set_input_files("#files", dicom)
        expect(tab.locator("#report")).to_have_text(model.generate(dicom))
        assert tab.get_by_role("alert").count() == 0
        tab.set_input_files("#files", refused)
        expect(tab.get_by_role("alert")).to_contain_text(words)
        assert (tab.locator("#report").count(), force.is_visible()) == (0, forceable)
    assert not [path for path in app.scratch.rglob("*") if path.is_file() and path.stat().st_size]


def test_copy_and_save_keep_the_report_with_its_notice(tab, model, chests):
    drop(tab, chests[0])
    tab.get_by_role("button", name="Copy").click()
    expect(tab.get_by_text("Copied.")).to_be_visible()
    with tab.expect_download() as download:
        tab.get_by_role("button", name="Save").click()
    saved = download.value.path().read_text("utf-8")
    assert download.value.suggested_filename == f"{chests[0].stem}.report.txt"
    assert saved == tab.evaluate("navigator.clipboard.readText()")
    assert saved.startswith(f"{NOTICE}\n\n{model.generate(chests[0])}\n")
    for part in (str(model.folder), f"{chests[0].name} (frontal)", PROBABILITY_NOTICE):
        assert part in saved
    tab.get_by_role("button", name="Forget this study").click()
    expect(tab.locator("#result")).to_be_empty()


def test_a_phone_shows_what_the_probabilities_mean_and_a_large_map(tab, chests):
    tab.set_viewport_size({"width": 390, "height": 844})
    drop(tab, chests[0])
    expect(tab.locator("#meaning")).to_have_text(PROBABILITY_NOTICE)
    assert not {"0%", "100%"} & set(tab.locator("#findings td:last-child").all_inner_texts())
    assert tab.evaluate("document.documentElement.scrollWidth") == 390
    tab.locator("#maps button").first.click()
    enlarged = tab.locator("#enlarged img")
    assert enlarged.bounding_box()["width"] == 390
    assert enlarged.evaluate("image => image.decode().then(() => image.naturalWidth)") == 800
    expect(tab.locator("#enlarged")).to_contain_text(f"Frontal, {chests[0].name}")
    tab.get_by_role("button", name="Close").click()
    expect(enlarged).to_be_hidden()


def test_a_slow_upload_holds_up_no_other_and_never_replaces_a_later_study(tab, app, model, chests):
    stalled = HTTPConnection("127.0.0.1", app.port, timeout=60)
    headers = {"Content-Type": "multipart/form-data; boundary=b", "Content-Length": "1000"}
    stalled.request("POST", "/report", b"--b\r\n", headers)
    tab.route("**/report", lambda route: None, times=1)  # The first study's request is never answered.
    with tab.expect_request("**/report"):
        tab.set_input_files("#files", chests[0])
    with tab.expect_event("requestfailed"):
        drop(tab, chests[1])
    expect(tab.locator("#inputs")).to_contain_text(chests[1].name)
    expect(tab.locator("#report")).to_have_text(model.generate(chests[1]))
    stalled.close()


def test_the_server_answers_only_its_own_page_and_writes_only_in_its_own_folder(app):
    sockets = psutil.Process(app.pid).net_connections()
    assert {end.ip for each in sockets for end in (each.laddr, each.raddr) if end} == {"127.0.0.1"}
    assert "default-src 'self';" in requests.get(app.address, timeout=60).headers["Content-Security-Policy"]
    assert requests.get(app.address, headers={"Host": "elsewhere.test"}, timeout=60).status_code == 400

    def send(name, **headers):
        form = {"name": (None, name), "file": ("upload", b"content")}
        return requests.post(f"{app.address}/studies", files=form, headers=headers, timeout=60)

    assert send("a.png", Origin="http://elsewhere.test").status_code == 403
    assert "leads out of its folder" in send("../a.png").text
    assert not (app.scratch / "a.png").exists()
