import hashlib
import logging
import random
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import layouts
import pytest

from medreport.data import download
from medreport.data.ingest import ingest
from medreport.data.source import Source
from medreport.errors import MedreportError

REPORTS, IMAGES = "NLMCXR_reports.tgz", "NLMCXR_png.tgz"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.lstrip("/")
        data = server.files.get(name)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.ranges else 0
        server.asked.append((name, start))
        if data is None:
            return self.send_error(404)
        past = start >= len(data)
        self.send_response(416 if past else 206 if start else 200)
        self.send_header("Content-Range", f"bytes {'*' if past else f'{start}-{len(data) - 1}'}/{len(data)}")
        self.send_header("Content-Length", str(len(data[start:])))
        self.end_headers()
        self.wfile.write(data[start:][: server.cut])

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    layouts.iu_openi_packed(tmp_path / "served")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {path.name: path.read_bytes() for path in (tmp_path / "served").iterdir()}
        server.asked, server.cut, server.ranges = [], None, True
        known = hashlib.sha256(server.files[REPORTS]).hexdigest()
        monkeypatch.setattr(download, "_CHECKSUMS", {REPORTS: known, IMAGES: None})
        monkeypatch.setattr(download, "_SERVER", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_download_shows_the_licence_happens_once_and_ingests(server, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    for _ in range(2):
        download.download_iu_xray(tmp_path / "iu")
    assert caplog.text.count("CC BY-NC-ND 4.0") == 1
    assert server.asked == [(REPORTS, 0), (IMAGES, 0)]
    assert ingest(Source(path=str(tmp_path / "iu")), tmp_path / "studies.parquet").images == 60


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_resumes(server, tmp_path, ranges):
    server.files[IMAGES], server.cut = b"\x1f\x8b" + random.Random(0).randbytes(500_000), 100_000
    with pytest.raises(MedreportError, match="connection failed"):
        download.download_iu_xray(tmp_path / "iu")
    assert not (tmp_path / "iu" / IMAGES).exists()
    server.cut, server.ranges = None, ranges
    download.download_iu_xray(tmp_path / "iu")
    assert (tmp_path / "iu" / IMAGES).read_bytes() == server.files[IMAGES]
    assert (server.asked[-1][1] > 100_000) == ranges


@pytest.mark.parametrize("extra", [b"", b"left from another file"])
def test_a_partial_file_that_is_whole_or_too_long_is_settled(server, tmp_path, extra):
    (tmp_path / f".{IMAGES}.partial").write_bytes(server.files[IMAGES] + extra)
    download.download_iu_xray(tmp_path)
    assert (tmp_path / IMAGES).read_bytes() == server.files[IMAGES]


@pytest.mark.parametrize(
    ("answer", "message"),
    [(b"<!DOCTYPE html>Back soon", "web page"), (b"\x1f\x8bother", "checksum"), (None, "404")],
)
def test_a_wrong_answer_is_explained_and_not_kept(server, tmp_path, answer, message):
    server.files[REPORTS] = answer
    with pytest.raises(MedreportError, match=message):
        download.download_iu_xray(tmp_path / "iu")
    assert not list((tmp_path / "iu").iterdir())


def test_the_known_checksum_is_that_of_the_real_archive(shared_data):
    real = (shared_data / "iu_xray_openi" / REPORTS).read_bytes()
    assert hashlib.sha256(real).hexdigest() == download._CHECKSUMS[REPORTS]
