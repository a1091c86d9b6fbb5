import base64
import io
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
import zlib
from importlib import metadata
from pathlib import Path

import grimp
import numpy as np
import pandas as pd
import pytest
import requests
from layouts import write_dicom
from mlflow.exceptions import MlflowException
from PIL import Image
from projects import ENVIRONMENT
from trained import trained, untrained  # noqa: F401

import medreport
from medreport.errors import MedreportError
from medreport.loading import load
from medreport.tracking import served
from medreport.tracking.packaging import fetch_model, log_model
from medreport.tracking.runs import Tracker

pytestmark = pytest.mark.xdist_group("packaging")


@pytest.fixture(scope="module")
def home(trained, tmp_path_factory, with_empty_store):  # noqa: F811
    """A project, moved since a model was registered in it as m@champion."""
    former = tmp_path_factory.mktemp("registry") / "former"
    folder = Path(shutil.copytree(trained(), former / "model"))
    (folder / "patients.csv").touch()
    tracker = Tracker(with_empty_store(former))
    run_id = tracker.client.create_run(tracker.experiment_id).info.run_id
    tracker.client.create_registered_model("m")
    tracker.client.create_model_version("m", log_model(tracker, run_id, folder), run_id)
    tracker.client.set_registered_model_alias("m", "champion", "1")
    log_model(tracker, run_id, untrained(folder))  # the same run, another model
    return former.rename(former.with_name("moved here"))


def encoded(content):
    return base64.b64encode(content).decode()


def test_an_address_gives_the_registered_folder_and_no_more(home, trained, phantoms, monkeypatch):  # noqa: F811
    for address in ("models:/m@champion", "models:/m/1"):
        fetched, own = fetch_model(address, home), trained()
        assert {f.name: f.read_bytes() for f in fetched.iterdir()} == {
            f.name: f.read_bytes() for f in own.iterdir()
        }
    monkeypatch.chdir(home)
    image = phantoms[0]["images"][0][0]
    assert load("models:/m@champion").generate(image) == load(own).generate(image)


def test_unknown_addresses_are_named_and_make_no_store(home, tmp_path):
    for address, message in [
        ("models:/m@other", "alias other"),
        ("models:/m/2", "not found"),
        ("models:/x/1", "x"),
    ]:
        with pytest.raises(MedreportError, match=f"Cannot fetch {address}: .*{message}"):
            fetch_model(address, home)
    with pytest.raises(MedreportError, match=r"no mlflow\.db"):
        fetch_model("models:/m/1", tmp_path)
    assert not any(tmp_path.iterdir())


def test_models_that_hold_or_need_reports_are_refused(home, tmp_path):
    for folder, message in [
        (untrained(tmp_path / "n", "nearest_neighbour"), "training reports"),
        (untrained(tmp_path / "p", "ppked"), "holds every training report"),
        (untrained(tmp_path / "t", objective="t"), "text-to-text"),
    ]:
        with pytest.raises(MedreportError, match=message):
            log_model(Tracker(home), "no run", folder)


def test_the_package_carries_its_code_and_names_neither_medreport_on_pypi_nor_this_machine(home):
    package = fetch_model("models:/m/1", home).parents[1]
    assert (package / "code" / "medreport" / "tracking" / "served.py").is_file()
    for name in ("requirements.txt", "conda.yaml", "python_env.yaml"):
        assert "medreport" not in (package / name).read_text()
    places = [home.parent, Path(medreport.__file__).parent, sys.prefix]
    for file in filter(Path.is_file, package.rglob("*")):
        assert not any(str(place).encode() in file.read_bytes() for place in places), file


def test_the_requirements_name_every_library_that_serving_imports(home):
    graph = grimp.build_graph("medreport", include_external_packages=True, cache_dir=None)
    starts = [
        "medreport.tracking.served",
        "medreport.inference.rexrank",
        *graph.find_descendants("medreport.methods"),
    ]
    imported = set().union(*map(graph.find_upstream_modules, starts)) - sys.stdlib_module_names
    imported -= {"radgraph", "appdirs"}  # an optional metric, and what it brings
    imported -= {"torchxrayvision"}  # listed for the models that use it
    imported -= {"jieba"}  # test_words.py shows that a stored model generates without its splitter
    owners = metadata.packages_distributions()
    needed = {owners[name][0].lower() for name in imported if not name.startswith("medreport")}
    listed = (fetch_model("models:/m/1", home).parents[1] / "requirements.txt").read_text().split()
    assert "torch" in needed
    assert needed - {"mlflow-skinny", "mlflow-tracing"} <= {line.partition("==")[0] for line in listed}


def test_a_file_past_the_limit_is_refused_as_a_bad_request(trained, monkeypatch):  # noqa: F811
    monkeypatch.setattr(served, "MAX_IMAGE_BYTES", 2**20)
    with pytest.raises(MlflowException, match="larger than 1 MB") as caught:
        served._load_pyfunc(trained()).predict(pd.DataFrame({"images": [[encoded(bytes(2**20 + 1))]]}))
    assert caught.value.get_http_status_code() == 400


def vast_png():
    """A whole header that promises 10,000 pixels a side."""
    stream = io.BytesIO()
    Image.new("L", (1, 1)).save(stream, "PNG")
    data = stream.getvalue()
    header = b"IHDR" + struct.pack(">II", 10_000, 10_000) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.fixture
def server(home):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    fetch_model("models:/m/1", home)  # any medreport command mends the paths of a moved project
    command = f"mlflow models serve -m models:/m@champion --env-manager local --host 127.0.0.1 --port {port}"
    environment = ENVIRONMENT | {"MLFLOW_TRACKING_URI": "sqlite:///mlflow.db"}
    with (
        subprocess.Popen(command.split(), cwd=home, env=environment, start_new_session=True) as process,
        requests.Session() as session,
    ):
        session.trust_env = False
        try:
            for _ in range(1200):
                assert process.poll() is None
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.2)
            yield lambda *rows: session.post(
                f"http://127.0.0.1:{port}/invocations", json={"dataframe_records": rows}, timeout=120
            )
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.integration
def test_mlflow_serves_reports_and_outlives_bad_requests(server, trained, phantoms, tmp_path):  # noqa: F811
    writer = load(trained())
    by_report = {writer.generate(images[0]): Path(images[0]) for images in phantoms[0]["images"][:12]}
    (first, a), (second, b), *_ = by_report.items()
    write_dicom(tmp_path / "b.dcm", np.asarray(Image.open(b), np.uint16) * 16, ViewPosition="PA")
    png, dicom = encoded(a.read_bytes()), encoded((tmp_path / "b.dcm").read_bytes())

    for study, cause in [
        ({"images": [encoded(a.read_bytes()[:300])]}, "image 1 of study 2: image truncated or damaged"),
        ({"images": [png, encoded(b"hello")]}, "image 2 of study 2: not a PNG"),
        ({"images": [""]}, "not a PNG"),
        ({"images": [encoded(vast_png())]}, "80 megapixels"),
        ({"images": [str(a)]}, "no path or address"),
        ({"images": [a.as_uri()]}, "no path or address"),
        ({"images": [encoded(str(a).encode())]}, "not a PNG"),
        ({"images": []}, "Study 2 has no image"),
        ({"images": [png] * 32}, "1 to 32 images"),
        ({"images": png}, "images"),
        ({"image": [png]}, "image"),
    ]:
        answer = server({"images": [png]}, study)
        assert answer.status_code == 400, cause
        assert cause in answer.json()["message"]
    assert "one view for each" in server({"images": [png], "views": ["pa", "lateral"]}).json()["message"]

    answer = server(
        {"images": [png], "views": []},
        {"images": [png, dicom], "views": []},
        {"images": [dicom, png], "views": ["LL", "AP"]},
    )
    assert [row["report"] for row in answer.json()["predictions"]] == [first, second, first]
    assert "no diagnosis" in answer.json()["predictions"][0]["notice"]
