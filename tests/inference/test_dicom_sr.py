import shutil
import subprocess

import highdicom as hd
import numpy as np
import pydicom
import pytest
from layouts import write_dicom
from PIL import Image
from trained import medreport, trained  # noqa: F401

from medreport.errors import MedreportError
from medreport.loading import load
from medreport.notices import NOTICE

STUDY = {"StudyInstanceUID": "1.2.5", "SeriesInstanceUID": "1.2.6", "PatientID": "7"}


@pytest.fixture
def dicom(phantoms, tmp_path):
    def write(name, **tags):
        pixels = np.asarray(Image.open(phantoms[0]["images"][0][0]), np.uint16) * 16
        write_dicom(tmp_path / name, pixels, **STUDY | tags)
        return tmp_path / name

    return write


def test_the_report_is_unverified_and_tied_to_its_patient_study_and_image(trained, dicom, tmp_path, recwarn):  # noqa: F811
    image = dicom(
        "a.dcm", SpecificCharacterSet="ISO_IR 100", PatientName="Müller", PatientSex="U", StudyDate="00000000"
    )
    for _ in range(2):  # it may replace its own
        medreport("generate", trained(), image, "--out", out := tmp_path / "report.dcm")
    report = pydicom.dcmread(out)
    assert (report.Modality, report.VerificationFlag, report.PreliminaryFlag) == (
        "SR",
        "UNVERIFIED",
        "PRELIMINARY",
    )
    assert (report.StudyInstanceUID, report.PatientID, report.PatientName) == ("1.2.5", "7", "Müller")
    (series,) = report.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence
    assert (series.SeriesInstanceUID, series.ReferencedSOPSequence[0].ReferencedSOPInstanceUID) == (
        "1.2.6",
        "1.2.3.4",
    )
    texts = [
        item.TextValue for item in hd.sr.utils.find_content_items(report, value_type="TEXT", recursive=True)
    ]
    assert " ".join(texts).endswith(f"{NOTICE} {load(trained()).generate(image)}")
    assert not any("Müller" in str(warning.message) for warning in recwarn)
    if shutil.which("dsrdump"):  # DCMTK's reader, which checks the tree against the standard
        assert (
            NOTICE
            in subprocess.run(["dsrdump", "+Pl", out], capture_output=True, text=True, check=True).stdout
        )


def test_what_cannot_be_tied_or_would_overwrite_an_image_is_refused(trained, dicom, phantoms, tmp_path):  # noqa: F811
    image, out = dicom("a.dcm"), tmp_path / "report.dcm"
    before = image.read_bytes()
    for images, target, message in [
        ([image], image, "will not overwrite"),
        ([phantoms[0]["images"][0][0]], out, "tied to DICOM images"),
        ([image, dicom("b.dcm", StudyInstanceUID="1.2.9")], out, "different studies"),
        ([dicom("c.dcm", SeriesInstanceUID="")], out, "no SeriesInstanceUID"),
        ([tmp_path], out, "for one study"),
    ]:
        with pytest.raises(MedreportError, match=message):
            medreport("generate", trained(), *images, "--out", target)
    assert image.read_bytes() == before
    assert not out.exists()
    medreport("generate", trained(), image, "--out", out)
    with pytest.raises(MedreportError, match="another study"):
        medreport("generate", trained(), tmp_path / "b.dcm", "--out", out)
