import io
import tarfile
import zipfile

import pytest

from medreport.data.archives import unpack
from medreport.errors import MedreportError


def pack(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        return path
    with tarfile.open(path, "w:gz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def refused(archive, message):
    with pytest.raises(MedreportError, match=message):
        unpack(archive, archive.parent / "out")
    assert [path for path in archive.parent.rglob("*") if not path.is_dir()] == [archive]


@pytest.fixture(params=["a.zip", "a.tgz"])
def path(request, tmp_path):
    return tmp_path / request.param


@pytest.mark.parametrize("name", ["../../x", "a/../../../x", "..\\..\\x", "{}/x", "C:\\x"])
def test_nothing_is_written_outside_the_folder(path, name):
    refused(pack(path, {"fine": b"1", name.format(path.parent): b"2"}), "outside its folder")


def test_links_are_refused(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        link = tarfile.TarInfo("a")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive.addfile(link)
    refused(tmp_path / "a.tar", "a link")


def test_an_archive_that_expands_too_far_is_refused(path):
    refused(pack(path, {"zeros": bytes(65 * 2**20)}), "200 times")


@pytest.mark.parametrize("lost", [4, 60])
def test_a_truncated_archive_is_refused(path, lost):
    path.write_bytes(pack(path, {"a": bytes(range(256)), "b": b"2"}).read_bytes()[:-lost])
    refused(path, "cut short")


def test_an_archive_is_unpacked_again_only_when_it_changes(path, tmp_path):
    file = unpack(pack(path, {"./d/a": b"1"}), tmp_path / "out") / "d" / "a"
    file.write_bytes(b"kept")
    assert (unpack(path, tmp_path / "out") / "d" / "a").read_bytes() == b"kept"
    assert (unpack(pack(path, {"longer name": b"2"}), tmp_path / "out") / "longer name").read_bytes() == b"2"
    assert not file.exists()
