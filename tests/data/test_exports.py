"""Hospitals' and language models' exports, through the functions that users call."""

import json
import zipfile

import imagecodecs
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

import medreport
from medreport.data.demo import write_demo
from medreport.data.images import load_image
from medreport.errors import MedreportError
from medreport.inference.study_finder import find_studies

LINES = ["The heart is enlarged", "No pneumothorax", "There is a small left pleural effusion"]
REPORT = "\n".join(LINES)
PIXELS = np.add.outer(np.arange(64) * 40, np.arange(48) * 31).astype(np.uint16)  # They take 12 bits.


def positives(source, **options):
    labels = medreport.label(source, **options).set_index("id")
    return [set(row.index[row == 1]) for _, row in labels.fillna(0).iterrows()]


def ingested(folder, rows, name="reports.json", **options):
    Image.fromarray(PIXELS).save(folder / "a.png")
    (folder / name).write_text(json.dumps(rows))
    return medreport.ingest(folder / name, folder / "studies.parquet", **options)


def test_a_score_says_what_it_removed_and_raw_removes_nothing(caplog):
    references = ["The heart is enlarged today.", "The lungs are quite clear."]
    predictions = [f"<think>{'Perhaps edema. ' * 1500}</think>{references[0]}", references[1]]
    caplog.set_level("INFO", "medreport")
    scores = medreport.score(predictions, [f"<p>{text}</p>" for text in references], metrics="bleu")
    assert scores["bleu4"] == pytest.approx(1)
    assert "|removed:html,reasoning|" in scores.signature
    assert "a reasoning block from 1 report" in caplog.text
    assert "HTML from 2 reports" in caplog.text
    assert "removed:" not in medreport.score(references, references, metrics="bleu").signature

    raw = medreport.score(
        [f"startseq {text}" for text in references], references, metrics="bleu", protocol="raw"
    )
    assert raw["bleu1"] == pytest.approx(10 / 12)
    assert "removed:" not in raw.signature
    compared = medreport.compare(references, predictions, references, metrics="bleu")
    assert "|removed:reasoning|" in compared["signature"].iloc[0]


def test_ingest_finds_sections_under_the_wrapping_and_its_table_remembers_it(tmp_path):
    report = r"{\rtf1\ansi {\b HISTORY:} Cough.\par {\b FINDINGS:}\par Clear lungs.\par IMPRESSION: Normal.}"
    studies = ingested(tmp_path, [{"id": "1", "image": "a.png", "report": report}], sections="findings")
    assert (studies["reports"][0], studies["indication"][0]) == (["Clear lungs."], "Cough.")
    assert studies.attrs["unwrapped"] == ["rtf"]


def test_lines_are_joined_in_their_order_by_every_reader(tmp_path):
    order = [(10, 2), (1, 0), (2, 1)]
    rows = [
        {"id": "1", "image": "a.png", "line_no": number, "report": LINES[index]} for number, index in order
    ]
    assert ingested(tmp_path, rows)["reports"].tolist() == [[REPORT]]
    assert positives(rows) == [{"Cardiomegaly", "Pleural Effusion"}]
    assert positives(pd.DataFrame([*rows, rows[0] | {"line_no": "NULL", "report": "NULL"}])) == positives(
        rows
    )
    table = pd.DataFrame(rows).rename(columns={"report": "reference"}).assign(prediction=" ".join(LINES))
    assert medreport.score(table, metrics="bleu")["bleu4"] == pytest.approx(1)
    with pytest.raises(MedreportError, match="row 4: 'line_no' holds no number"):
        medreport.label([*rows, rows[0] | {"line_no": "last"}])
    with pytest.raises(MedreportError, match="row 4: the study has another text"):
        medreport.label([*rows, rows[0] | {"report": "An addendum"}])


def test_rows_without_line_numbers_stay_references_and_ingest_says_so(tmp_path, caplog):
    caplog.set_level("INFO", "medreport")
    rows = [{"id": "1", "image": "a.png", "part": n, "report": line} for n, line in enumerate(LINES)]
    assert ingested(tmp_path, rows)["reports"].tolist() == [LINES]
    assert "Studies with several reports" in caplog.text
    assert ingested(tmp_path, rows, columns={"line": "part"})["reports"].tolist() == [[REPORT]]


def test_a_conversation_gives_the_assistants_turn(tmp_path):
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Any edema?"}]}
    answer = {"role": "assistant", "content": [{"type": "text", "text": REPORT}]}
    record = {"id": "1", "image": "a.png", "messages": [question, answer]}
    assert ingested(tmp_path, [record])["reports"].tolist() == [[REPORT]]
    assert positives([record]) == [{"Cardiomegaly", "Pleural Effusion"}]

    turns = [
        {"role": role, "content": text} for role, text in [("user", "Report?"), ("assistant", REPORT)] * 2
    ]
    with pytest.raises(MedreportError, match=r"has 2 turns.*report=messages\.1\.content"):
        ingested(tmp_path, [record | {"messages": turns}])
    studies = ingested(tmp_path, [record | {"messages": turns}], columns={"report": "messages.1.content"})
    assert studies["reports"].tolist() == [[REPORT]]


def test_label_asks_which_side_to_read():
    rows = [{"id": "1", "report": "No effusion.", "generated": "Left effusion."}]
    with pytest.raises(MedreportError, match="--column report or --column generated"):
        medreport.label(rows)
    assert positives(rows, column="generated") == [{"Pleural Effusion"}]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("MSH|^~\\&|RIS|A\rOBX|1|TX|GDT||Clear lungs.\r", "HL7"),
        ('{"resourceType": "DiagnosticReport", "id": "1", "text": {"div": "Chest"}}', "FHIR"),
    ],
)
def test_messages_are_refused_by_name_with_the_way_out(tmp_path, text, name):
    (tmp_path / "export.txt").write_text(text)
    with pytest.raises(MedreportError, match=f"holds {name}.*columns `id` and `report`"):
        medreport.label(tmp_path / "export.txt")


def test_r2gens_layout_with_other_keys_keeps_its_split(tmp_path):
    write_demo(tmp_path, 6)
    entries = [
        {"uid": number, "Befund": f"Befund {number}.", "Bilder": [file.name], "labels": 3}
        for number, file in enumerate(sorted(tmp_path.rglob("*.png"))[:6])
    ]
    rows = {"train": entries[:2], "val": entries[2:3], "test": entries[3:]}
    studies = ingested(tmp_path, rows, columns={"report": "Befund", "image": "Bilder"})
    assert studies["split"].tolist() == ["train"] * 2 + ["val"] + ["test"] * 3
    with pytest.raises(MedreportError, match="--column report=NAME"):
        ingested(tmp_path, rows)


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("Blunting would indicate an effusion.", {"No Finding"}),
        ("Sharp angles; blunting of the angles would suggest a pleural effusion.", {"No Finding"}),
        ("Cardiomegaly. Air under the diaphragm would mean pneumothorax or a fracture.", {"Cardiomegaly"}),
        ("Kerley lines would imply edema, but there is only a left effusion.", {"Pleural Effusion"}),
        ("The left angle is blunted, which would indicate an effusion.", {"Pleural Effusion"}),
        ("If there is blunting, this would indicate an effusion.", {"No Finding"}),
        ("The presence of a pleural line would indicate a pneumothorax.", {"No Finding"}),
        ("Persistent moderate pneumothorax would suggest an air leak.", {"Pneumothorax"}),
        ("Fever would suggest pneumonia, and there is a large right pneumothorax.", {"Pneumothorax"}),
        ("Lingular opacity would suggest pneumonia.", {"Lung Opacity"}),
        ("These findings would indicate edema.", {"Edema"}),
    ],
)
def test_explaining_a_sign_states_no_finding(sentence, expected):
    assert positives([f"The lungs are expanded. {sentence}"]) == [expected]


# Images


@pytest.mark.parametrize(
    "encode",
    [
        lambda: imagecodecs.png_encode(np.dstack([PIXELS] * 3)),
        lambda: imagecodecs.png_encode(np.dstack([PIXELS, np.full_like(PIXELS, 65535)])),
        lambda: imagecodecs.png_encode(np.dstack([PIXELS] * 3 + [np.full_like(PIXELS, 65535)])),
        lambda: imagecodecs.tiff_encode(np.dstack([PIXELS] * 3), photometric="rgb", compression="lzw"),
        lambda: imagecodecs.tiff_encode(np.stack([PIXELS] * 3), photometric="rgb", planarconfig="separate"),
        lambda: imagecodecs.tiff_encode(4095 - PIXELS, photometric="miniswhite", byteorder=">"),
        lambda: imagecodecs.tiff_encode(PIXELS / 4095),
        lambda: imagecodecs.tiff_encode(np.dstack([PIXELS] * 3), photometric="rgb", bigtiff=True),
    ],
)
def test_deep_images_keep_their_grey_levels(encode):
    expected = np.rint(PIXELS / PIXELS.max() * 255)
    np.testing.assert_allclose(np.asarray(load_image("image", encode())), expected, atol=1)


def test_a_colour_picture_is_the_same_in_16_bits():
    colour = np.random.default_rng(0).integers(30, 220, (9, 7, 3), dtype=np.uint8)
    for factor in (256, 257):
        image = load_image("image", imagecodecs.png_encode(colour.astype(np.uint16) * factor))
        np.testing.assert_array_equal(np.asarray(image), colour)


def item(**values):
    dataset = Dataset()
    dataset.update(values)
    return dataset


def save_dicom(path, sop_class=uid.ComputedRadiographyImageStorage, study="1.2.3", **values):
    dataset = item(SOPClassUID=sop_class, SOPInstanceUID=uid.generate_uid(), StudyInstanceUID=study, **values)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    if "ContentSequence" not in values:
        dataset.set_pixel_data(PIXELS + int(study[-1]), "MONOCHROME2", 16)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def save_report(path, findings=LINES, **values):
    def content(name, relationship="CONTAINS", **more):
        return item(RelationshipType=relationship, ConceptNameCodeSequence=[item(CodeMeaning=name)], **more)

    lines = [content("Finding", ValueType="TEXT", TextValue=line) for line in findings]
    sequence = [
        content("Observer", "HAS OBS CONTEXT", ValueType="TEXT", TextValue="Dr. Edema"),
        content("History", ValueType="TEXT", TextValue="Pneumonia."),
        content("Findings", ValueType="CONTAINER", ContentSequence=lines),
    ]
    return save_dicom(path, uid.BasicTextSRStorage, Modality="SR", ContentSequence=sequence, **values)


@pytest.mark.parametrize("groups", ["SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"])
def test_a_window_in_a_functional_group_is_used(tmp_path, groups):
    window = {"WindowCenter": 1000, "WindowWidth": 500}
    in_group = save_dicom(tmp_path / "a", **{groups: [item(FrameVOILUTSequence=[item(**window)])]})
    assert load_image(in_group) == load_image(save_dicom(tmp_path / "b", **window))
    assert load_image(in_group) != load_image(save_dicom(tmp_path / "c"))


def test_a_structured_report_is_labelled_without_its_history(tmp_path):
    assert positives(save_report(tmp_path / "report.dcm")) == [{"Cardiomegaly", "Pleural Effusion"}]


@pytest.fixture
def disc(tmp_path):
    folder, capture = tmp_path / "cd", uid.SecondaryCaptureImageStorage
    save_dicom(folder / "A/1", capture, SeriesDescription="Screen")
    save_dicom(
        folder / "A/2", uid.DigitalXRayImageStorageForProcessing, PresentationIntentType="FOR PROCESSING"
    )
    save_dicom(folder / "A/3")
    save_report(folder / "A/4", VerificationFlag="VERIFIED", AccessionNumber="A7")
    save_report(folder / "A/5", ["A draft."], ContentDate="20300101")
    save_dicom(folder / "B/1", capture, study="1.2.4", ConversionType="SD")
    save_dicom(folder / "C/1", capture, study="1.2.5", SeriesDescription="PA, low dose")
    save_dicom(folder / "C/3", capture, study="1.2.5", SeriesDescription="Request form")
    save_dicom(folder / "C/4", uid.RawDataStorage, study="1.2.5", ContentSequence=[])
    save_report(folder / "C/2", study="1.2.5", Manufacturer="medreport")
    (folder / "DICOMDIR").write_bytes(b"")
    Image.fromarray(PIXELS).save(folder / "logo.png")
    return folder


def test_on_a_cd_only_the_radiographs_are_read(disc):
    for path in (disc, disc / "DICOMDIR"):
        assert [study.images for study in find_studies(path)] == [[disc / "A/3"], [disc / "C/1"]]


def test_ingest_pairs_a_cds_radiographs_with_the_verified_report(disc, tmp_path):
    with zipfile.ZipFile(tmp_path / "cd.zip", "w") as archive:
        for file in disc.rglob("*"):
            archive.write(file, file.relative_to(tmp_path))
    for source in (disc, tmp_path / "cd.zip"):
        (study,) = medreport.ingest(source, tmp_path / "studies.parquet", sections="findings").itertuples()
        assert (study.id, study.reports, study.indication) == ("A7", [" ".join(LINES)], "Pneumonia.")
        assert [image[-3:] for image in study.images] == ["A/3"]


def test_a_table_of_reports_wins_over_a_structured_report_among_its_images(disc):
    (disc / "z/deep").mkdir(parents=True)
    (disc / "z/deep/reports.csv").write_text("image,report\n../../A/3,Clear lungs.\n")
    assert medreport.ingest(disc, disc.parent / "studies.parquet")["reports"].tolist() == [["Clear lungs."]]


def test_a_coded_finding_keeps_its_denial(tmp_path):
    def code(value, relationship, *children):
        codes = {"ConceptCodeSequence": [item(CodeMeaning=value)], "ContentSequence": list(children)}
        return item(RelationshipType=relationship, ValueType="CODE", **codes)

    content = [
        code("Pneumothorax", "CONTAINS", code("Absent", "HAS PROPERTIES")),
        code("Cardiomegaly", "CONTAINS"),
    ]
    assert positives(save_dicom(tmp_path / "a.dcm", uid.EnhancedSRStorage, ContentSequence=content)) == [
        {"Cardiomegaly"}
    ]


# The cases that lie beside a maintainer's clone

FINDINGS = [{"No Finding"}, {"Cardiomegaly", "Pleural Effusion"}, {"Consolidation"}, {"Pneumothorax"}]


@pytest.fixture
def cases(shared_data):
    return shared_data.parent / "cases" / "exports"


@pytest.mark.parametrize(
    "name",
    [
        "think",
        "medgemma-thought",
        "prompt-echo",
        "grounded-tags",
        "json-answer",
        "startseq",
        "markup-in-references",
    ],
)
def test_a_wrapped_perfect_report_scores_one(cases, name):
    scores = medreport.score(cases / f"{name}.csv", metrics="bleu,clinical", resamples=0)
    assert (scores["bleu4"], scores["clinical_f1_micro"]) == pytest.approx((1, 1))
    assert positives(cases / f"{name}.csv", column="prediction") == positives(cases / "plain-reports.csv")


@pytest.mark.parametrize(
    "name",
    [
        "hl7-hex-breaks.csv",
        "hl7-tilde.csv",
        "hl7-escapes.csv",
        "html.csv",
        "rtf.csv",
        "row-per-line.csv",
        "conversations.json",
    ],
)
def test_an_export_is_ingested_and_labelled_as_the_plain_reports_are(cases, name, tmp_path):
    def sentences(source):
        reports = medreport.ingest(source, tmp_path / "studies.parquet")["reports"]
        return [sorted(text.replace(".", " ").replace(":", " ").split()) for (text,) in reports]

    without_heading = [[word for word in words if word != "FINDINGS"] for words in sentences(cases / name)]
    assert without_heading == sentences(cases / "plain-reports.csv")
    assert positives(cases / name) == FINDINGS


def test_the_other_cases(cases):
    for name in ("rgb48.png", "rgb48.tif", "greyalpha32.png", "white-is-zero-16be.tif", "f64.tif"):
        np.testing.assert_allclose(
            load_image(cases / name), np.asarray(load_image(cases / "expected.png"), int), atol=1
        )
    assert load_image(cases / "window-in-group.dcm") == load_image(cases / "window-at-top.dcm")
    (study,) = find_studies(cases / "cd")
    assert [image.parent.name for image in study.images] == ["SE000001"]
    assert positives(cases / "conditional.csv") == [{"No Finding"}] * 2
    labels = medreport.label(cases / "report-sr.dcm")
    assert labels[["Pleural Effusion", "Pneumothorax"]].to_numpy().tolist() == [[1, 0]]
    passages = pd.read_csv(cases / "labeller-passages.csv")
    for found, row in zip(positives(list(passages["report"])), passages.itertuples(), strict=True):
        assert (row.observation in found) == (row.expected == "positive"), row.kind
