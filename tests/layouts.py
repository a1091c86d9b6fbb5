"""Small invented data sets, one for each layout that ingest reads.

Each function takes a folder and an optional marker word, writes the files, and returns the fields of
a `Source`. The marker goes into every report, and into ids and image names where the layout allows.
Every layout gives `COUNT` studies, all kept, with none of the three splits empty.
"""

import csv
import gzip
import io
import json
import random
import shutil
import tarfile
import textwrap
import zipfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pydicom
from PIL import Image

COUNT = 30

_FINDINGS = {
    "Cardiomegaly": ("The heart is enlarged, in keeping with cardiomegaly.", "Heart size is normal today."),
    "Pleural Effusion": ("A small {} pleural effusion has collected.", "No pleural effusion has formed."),
    "Pneumothorax": ("A thin {} pneumothorax caps the apex.", "Neither side shows a pneumothorax."),
    "Atelectasis": ("A band of atelectasis crosses the {} base.", "Both lungs are clear throughout."),
}


@dataclass
class Case:
    number: int
    split: str
    labels: list
    findings: str
    impression: str

    @property
    def mesh(self):
        return self.labels or ["normal"]

    @property
    def patient(self):
        return (self.number + 1) // 2

    @property
    def indication(self):
        return f"Cough for {self.number} days."

    @property
    def is_follow_up(self):
        """A patient's odd study is the later, so that neither ids nor rows give the order away."""
        return self.number % 2 == 1


def cases(marker=""):
    """Chest studies numbered from 1: 18 train, 6 val and 6 test, two to a patient, a third normal."""
    rng, made = random.Random(0), []
    for number in range(1, COUNT + 1):
        labels = sorted(rng.sample(list(_FINDINGS), number % 3))
        side = rng.choice(["left", "right"])
        sentences = [pair[name not in labels].format(side) for name, pair in _FINDINGS.items()]
        rng.shuffle(sentences)
        note = f" Reviewed with {marker}." if marker else ""
        impression = f"New {' and '.join(labels).lower()}." if labels else "Nothing acute in the chest."
        split = "train" if number <= 18 else "val" if number <= 24 else "test"
        made.append(Case(number, split, labels, " ".join(sentences) + note, impression + note))
    return made


def pixels(seed, size=32):
    """A smooth 8-bit picture that spans 0 to 255 and differs for every seed."""
    coarse = np.random.default_rng(seed).random((4, 4), dtype=np.float32)
    smooth = np.asarray(Image.fromarray(coarse).resize((size, size), Image.Resampling.BICUBIC))
    return np.rint((smooth - smooth.min()) / np.ptp(smooth) * 255).astype(np.uint8)


def write_dicom(path, array, photometric="MONOCHROME2", bits=12, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(array, photometric, bits, generate_instance_uid=False)
    dataset.SOPInstanceUID = "1.2.3.4"
    dataset.update(tags)
    dataset.save_as(path, enforce_file_format=True)


def write_image(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".dcm":
        write_dicom(path, pixels(seed).astype(np.uint16) * 16)
    else:
        Image.fromarray(pixels(seed)).save(path)


def write_csv(path, rows, **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    _write(path, text.getvalue())


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text.encode(), mtime=0) if path.suffix == ".gz" else text.encode())


def _iu_name(case, view):
    return f"{case.number}_IM-{case.number + 70:04}-{view + 1}001"


def iu_kaggle(folder, marker=""):
    reports, projections = [], []
    for case in cases(marker):
        mesh = ";".join(case.mesh)
        about = {"uid": case.number, "MeSH": mesh, "Problems": mesh, "image": "Chest, two views"}
        about["indication"] = case.indication
        reports.append(about | {"findings": case.findings, "impression": case.impression})
        for view, projection in enumerate(["Frontal", "Lateral"]):
            name = f"{_iu_name(case, view)}.dcm.png"
            projections.append({"uid": case.number, "filename": name, "projection": projection})
            write_image(folder / "images" / "images_normalized" / name, (case.number, view))
    write_csv(folder / "indiana_reports.csv", reports)
    write_csv(folder / "indiana_projections.csv", projections)
    return {"path": str(folder)}


def iu_openi(folder, marker=""):
    for case in cases(marker):
        names = [f"CXR{_iu_name(case, view)}" for view in range(2)]
        for view, name in enumerate(names):
            write_image(folder / "NLMCXR_png" / f"{name}.png", (case.number, view))
        lines = [
            '<?xml version="1.0" encoding="utf-8"?>',
            f'<eCitation><uId id="CXR{case.number}"/><MedlineCitation><Article><Abstract>',
            '<AbstractText Label="COMPARISON"/>',
            f'<AbstractText Label="INDICATION">{case.indication}</AbstractText>',
            f'<AbstractText Label="FINDINGS">{case.findings}</AbstractText>',
            f'<AbstractText Label="IMPRESSION">{case.impression}</AbstractText>',
            "</Abstract></Article></MedlineCitation><MeSH>",
            *(f"<major>{term}</major>" for term in case.mesh),
            "<automatic>thorax</automatic></MeSH>",
            *(f'<parentImage id="{name}"/>' for name in names),
            "</eCitation>",
        ]
        _write(folder / "ecgen-radiology" / f"{case.number}.xml", "\n".join(lines))
    _write(folder / "NLMCXR_png" / "Thumbs.db", "not a picture")
    return {"path": str(folder)}


def iu_openi_packed(folder, marker=""):
    loose = Path(iu_openi(folder / "loose", marker)["path"])
    with tarfile.open(folder / "NLMCXR_reports.tgz", "w:gz") as archive:
        archive.add(loose / "ecgen-radiology", "ecgen-radiology")
    with tarfile.open(folder / "NLMCXR_png.tgz", "w:gz") as archive:
        archive.add(loose / "NLMCXR_png", ".")
    shutil.rmtree(loose)
    return {"path": str(folder)}


def iu_r2gen(folder, marker=""):
    annotation = {"train": [], "val": [], "test": []}
    for case in cases(marker):
        name = f"CXR{_iu_name(case, 0).removesuffix('-1001')}"
        paths = [f"{name}/{view}.png" for view in range(2)]
        for view, path in enumerate(paths):
            write_image(folder / "images" / path, (case.number, view))
        entry = {"id": name, "report": case.findings, "image_path": paths, "split": case.split}
        annotation[case.split].append(entry)
    _write(folder / "annotation.json", json.dumps(annotation))
    return {"path": str(folder)}


def _mimic_images(marker):
    """Each image's case, view, ids, and path without the extension. Odd studies have two images."""
    for case in cases(marker):
        subject, study = 10_000_000 + 600_000 * case.patient, 50_000_000 + case.number
        for view in range(1 + case.number % 2):
            ids = {"dicom_id": f"{marker}{study:08x}-{view:08x}", "study_id": study, "subject_id": subject}
            yield case, view, ids, f"p{str(subject)[:2]}/p{subject}/s{study}/{ids['dicom_id']}"


def _mimic_reports(marker):
    def wrapped(text):
        return textwrap.fill(text, 79, initial_indent=" ", subsequent_indent=" ")

    return {
        f"files/{path.rsplit('/', 1)[0]}.txt": (
            f"{'FINAL REPORT':>45}\n INDICATION:  {case.indication}\n \n FINDINGS: \n \n"
            f"{wrapped(case.findings)}\n \n IMPRESSION: \n \n{wrapped(case.impression)}\n"
        )
        for case, _, _, path in _mimic_images(marker)
    }


def _mimic_tables(folder, marker):
    split, metadata, labels = [], [], {}
    for case, view, ids, _ in _mimic_images(marker):
        split.append(ids | {"split": case.split.replace("val", "validate")})
        when = {"StudyDate": 21500101, "StudyTime": 101500.25 if case.is_follow_up else 93000.5}
        metadata.append(ids | {"ViewPosition": ["AP" if case.number % 4 else "PA", "LL"][view]} | when)
        row = {
            name: "1.0" if name in case.labels else ["", "0.0", "-1.0"][case.patient % 3]
            for name in _FINDINGS
        }
        row["No Finding"] = "" if case.labels else "1.0"
        labels[case.number] = {"subject_id": ids["subject_id"], "study_id": ids["study_id"]} | row
    del labels[COUNT]  # a few official studies have no row either
    for name, rows in {"split": split, "metadata": metadata, "chexpert": list(labels.values())}.items():
        write_csv(folder / f"mimic-cxr-2.0.0-{name}.csv.gz", rows)


def mimic_jpg(folder, marker=""):
    """Two trees: the JPG release, and the other release's zip of reports."""
    _mimic_tables(folder / "jpg", marker)
    for case, view, _, path in _mimic_images(marker):
        write_image(folder / "jpg" / "files" / f"{path}.jpg", (case.number, view))
    with zipfile.ZipFile(folder / "mimic-cxr-reports.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in _mimic_reports(marker).items():
            archive.writestr(name, text)
    return {"path": str(folder / "jpg"), "reports": str(folder / "mimic-cxr-reports.zip")}


def mimic_dicom(folder, marker=""):
    """The DICOM release with its reports in the tree, and the JPG release's tables copied in."""
    _mimic_tables(folder, marker)
    records = []
    for case, view, ids, path in _mimic_images(marker):
        write_image(folder / "files" / f"{path}.dcm", (case.number, view))
        records.append(ids | {"path": f"files/{path}.dcm"})
    write_csv(folder / "cxr-record-list.csv.gz", records)
    for name, text in _mimic_reports(marker).items():
        _write(folder / name, text)
    return {"path": str(folder)}


def mimic_r2gen(folder, marker=""):
    annotation = {"train": [], "val": [], "test": []}
    for case, view, ids, path in _mimic_images(marker):
        write_image(folder / "images" / f"{path}.jpg", (case.number, view))
        entry = {"id": ids["dicom_id"], "study_id": ids["study_id"], "subject_id": ids["subject_id"]}
        annotation[case.split].append(entry | {"report": case.findings, "image_path": [f"{path}.jpg"]})
    _write(folder / "annotation.json", json.dumps(annotation))
    return {"path": str(folder)}


def bladder(folder, marker=""):
    """Ten slides of three patches. The last two slides are the test set, and there is no val."""
    rng, annotations = random.Random(0), {"train": {}, "test": {}}
    for n in range(COUNT):
        label, name = n % 3, f"{marker}7_{n // 3:05}_sub0_{n % 3:03}"
        degree = [["no", "hardly any"], ["slight", "some"], ["striking", "severe"]][label]
        captions = [
            f"Nuclei {f'on {marker} ' if marker else ''}display {rng.choice(degree)} pleomorphism. "
            f"The patch has {rng.choice(degree)} crowding. Polarity is {['kept', 'uneven', 'gone'][label]}. "
            f"Mitosis {rng.choice(['looks', 'seems'])} {['absent', 'scarce', 'common'][label]}. "
            f"Nucleoli {rng.choice(['look', 'seem'])} {['faint', 'faint', 'bold'][label]}. "
            f"{['Normal', 'Low grade', 'High grade'][label]}."
            for _ in range(5)
        ]
        annotations["train" if n < 24 else "test"][name] = {"caption": captions, "label": label}
        (folder / "Report" / "Images").mkdir(parents=True, exist_ok=True)
        colour = np.dstack([pixels((n, channel)) for channel in range(3)])
        Image.fromarray(colour).save(folder / "Report" / "Images" / f"{name}.png")
    for split, annotation in annotations.items():
        _write(folder / "Report" / f"{split}_annotation.json", json.dumps(annotation))
    return {"path": str(folder)}


def ultrasound(folder, marker="", organ="Thyroid"):
    """Two images to a study, and one file of all three splits, which starts with a byte-order mark."""
    splits = {"train": [], "val": [], "test": []}
    for case in cases(marker):
        names = [f"{marker}{case.number}_{number}.jpeg" for number in (1, 2)]
        (folder / f"{organ}_report").mkdir(parents=True, exist_ok=True)
        for number, name in enumerate(names):
            Image.fromarray(pixels((case.number, number))).save(folder / f"{organ}_report" / name)
        finding = f"{marker}见紫回声团，长_SCM_。" if case.labels else f"{marker}一切如常。"
        entry = {"uid": case.number, "finding": finding, "image_path": names, "labels": 1}
        splits[case.split].append(entry | {"split": case.split})
    (folder / f"new_{organ}2.json").write_text(json.dumps(splits, ensure_ascii=False), "utf-8-sig")
    (folder / "key_technical_words.txt").write_text("紫回声团\n", "utf-8")
    return {"path": str(folder)}


def _write_16_bits(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels(seed).astype(np.uint16) * 257).save(path)


def chexpert_plus(folder, marker=""):
    """The test studies are `valid`, and there is no val. Every fourth study has findings."""
    rows, labels = [], {"findings": [], "impression": [], "report": []}
    for case in cases(marker):
        split, patient = "valid" if case.split == "test" else "train", f"patient{case.patient:05}"
        findings = "" if case.number % 4 else f"\n{case.findings}\n"
        for view, name in enumerate(["Frontal", "Lateral"]):
            stem = f"{split}/{patient}/study{2 - case.number % 2}/view{view + 1}_{name.lower()}"
            write_image(folder / "PNG" / f"{stem}.png", (case.number, view))
            rows.append(
                {
                    "path_to_image": f"{stem}.jpg",
                    "path_to_dcm": f"{stem}.dcm",
                    "frontal_lateral": name,
                    "ap_pa": ["AP", ""][view],
                    "deid_patient_id": patient,
                    "patient_report_date_order": 10 if case.is_follow_up else 9,
                    "report": f"HISTORY:\n{case.indication}\nIMPRESSION:\n{case.impression}\nACCESSION:\n7",
                    "section_clinical_history": case.indication if case.number % 3 else "",
                    "section_history": "Inpatient." if case.number % 3 else case.indication,
                    "section_findings": findings,
                    "section_impression": f"\n{case.impression}\n",
                    "split": split,
                }
            )
            marked = {"impression": case.labels or ["No Finding"], "findings": ["Atelectasis"], "report": []}
            for section, names in marked.items():
                row = {
                    each: 1.0 if each in names else [None, -1.0][view] for each in [*_FINDINGS, "No Finding"]
                }
                labels[section].append(json.dumps({"path_to_image": f"{stem}.jpg"} | row))
    write_csv(folder / "df_chexpert_plus_240401.csv", rows)
    for section, lines in labels.items():
        _write(folder / "chexbert_labels" / f"{section}_fixed.json", "\n".join(lines))
    return {"path": str(folder)}


def rexgradient(folder, marker=""):
    """A study's lateral comes first. Beside it is a frontal, labelled in one study of two."""
    splits = {"train": {}, "valid": {}, "test": {}}
    for case in cases(marker):
        patient, accession, uid = f"{marker}P{case.patient}", f"A{case.number}", f"1.2.{case.number}"
        paths = [
            f"deid_png/{patient}/{accession}/studies/{uid}/series/{uid}.{n}/instances/{uid}.{n}.png"
            for n in (1, 0)
        ]
        for view, path in zip((1, 0), paths, strict=True):
            _write_16_bits(folder / path, (case.number, view))
        frontal = ["POSTERO_ANTERIOR", None, "AP", "UNKNOWN"][case.number % 4]
        splits[case.split.replace("val", "valid")][f"p{patient}_a{accession}_s{uid}"] = {
            "PatientID": patient,
            "AccessionNumber": accession,
            "StudyInstanceUid": uid,
            "StudyDate": 20190102 if case.is_follow_up else 20181230,
            "PatientAge": "029Y",
            "Indication": case.indication,
            "Comparison": float("nan"),
            "Findings": case.findings,
            "Impression": case.impression,
            "ImagePath": [f"../{path}" for path in paths],
            "ImageViewPosition": ["LL", frontal],
            "ImageShape": [[32, 32], [32, 32]],
        }
    for split, studies in splits.items():
        stem = folder / "metadata" / f"{split}_metadata"
        _write(Path(f"{stem}_view_position.json"), json.dumps(studies, indent=1))
        plain = {key: study | {"ImageViewPosition": [None, None]} for key, study in studies.items()}
        _write(stem.with_suffix(".json"), json.dumps(plain))
        write_csv(
            stem.with_suffix(".csv"), [{"id": key, "Findings": s["Findings"]} for key, s in studies.items()]
        )
    return {"path": str(folder)}


def padchest_id(number):
    """Too long for a float to tell one from the next."""
    return str(10**38 + number)


def padchest_gr(folder, marker=""):
    """A follow-up's prior is the patient's other study, whose own prior has an image but no report."""
    release, studies, master = folder / "PadChest GR ", [], []
    for case in cases(marker):
        name, prior = padchest_id(case.number), padchest_id(case.number + (1 if case.is_follow_up else 100))
        _write_16_bits(release / "Padchest_GR_files" / f"{name}_x.png", (case.number, 0))
        _write_16_bits(release / "PadChest_GR_progression_prior_studies" / f"{prior}_x.png", (case.number, 1))
        findings = []
        for sentence in case.findings.replace(". ", ".|").split("|"):
            labels = [each.lower() for each in case.labels if each.lower() in sentence]
            more = {"labels": labels, "boxes": [[0.1, 0.2, 0.5, 0.6]], "progression": None} if labels else {}
            findings.append({"sentence_en": sentence, "sentence_es": "Sí.", "abnormal": bool(labels)} | more)
        ids = {"StudyID": name, "ImageID": f"{name}_x.png"}
        studies.append(
            ids | {"PreviousStudyID": prior, "PreviousImageID": f"{prior}_x.png", "findings": findings}
        )
        about = {
            "PatientID": padchest_id(500 + case.patient),
            "split": case.split.replace("val", "validation"),
        }
        about["StudyDate"] = f"{2015 if case.is_follow_up else 2014}-03-01T00:00:00Z"
        master += [ids | about | {"label": label, "sentence_en": "Not this."} for label in case.mesh]
    _write(release / "grounded_reports_20240819.json", json.dumps(studies, indent=1))
    with zipfile.ZipFile(release / "master_table.csv.zip", "w") as archive:
        archive.writestr("master_table.csv", "\ufeff" + pd.DataFrame(master).to_csv(index=False))
    return {"path": str(folder)}


def embedded(seed):
    """An image as the hub stores it. Its `path` is no id."""
    Image.fromarray(pixels(seed)).save(stream := io.BytesIO(), "PNG")
    return {"bytes": stream.getvalue(), "path": "image.png"}


def hub_parquet(folder, marker=""):
    """Two files of training studies and one each of the others, with numbered classes and no id."""
    names = list(_FINDINGS)
    features = {"labels": {"feature": {"names": names, "_type": "ClassLabel"}, "_type": "List"}}
    features |= {"xrays": [{"_type": "Image"}], "text": {"dtype": "string", "_type": "Value"}}
    rows = [
        {
            "xrays": [embedded((case.number, view)) for view in range(2)],
            "text": case.findings,
            "patient": f"{marker}{case.patient}",
            "labels": [names.index(label) for label in case.labels],
        }
        for case in cases(marker)
    ]
    parts = {"train-00000-of-00002": rows[:9], "train-00001-of-00002": rows[9:18]}
    parts |= {"validation-00000-of-00001-3fa9": rows[18:24], "eval-00000-of-00001": rows[24:]}
    _write(folder / "data" / "README.md", "Invented.")
    _write(folder / "dataset_infos.json", "{}")
    for name, part in parts.items():
        about = {"huggingface": json.dumps({"info": {"features": features}})}
        pq.write_table(pa.Table.from_pylist(part, metadata=about), folder / "data" / f"{name}.parquet")
    return {"path": str(folder)}


def own_rows(folder, marker="", extension="png"):
    """A row per study of a user's table, after writing the images that the rows name."""
    rows = []
    for case in cases(marker):
        name = f"{marker}{case.number:04}"
        write_image(folder / "scans" / f"{name}.{extension}", (case.number, 0))
        rows.append(
            {
                "Study ID": name,
                "Patient ID": f"{marker}{case.patient:03}",
                "Image": f"scans/{name}.{extension}",
                "Report": case.findings,
                "Split": case.split.replace("val", "dev"),
                "Site": ["north", "south"][case.number % 2],
            }
        )
    return rows


def own_table(folder, marker="", *, suffix="csv", extension="png"):
    frame, path = pd.DataFrame(own_rows(folder, marker, extension)), folder / f"reports.{suffix}"
    writers = {
        "csv": partial(frame.to_csv, index=False),
        "tsv": partial(frame.to_csv, index=False, sep="\t"),
        "xlsx": partial(frame.to_excel, index=False, startrow=2),
        "jsonl": partial(frame.to_json, orient="records", lines=True),
        "parquet": frame.to_parquet,
    }
    writers[suffix](path)
    return {"path": str(path)}


LAYOUTS = {
    "iu_kaggle": iu_kaggle,
    "iu_openi": iu_openi,
    "iu_openi_packed": iu_openi_packed,
    "iu_r2gen": iu_r2gen,
    "mimic_jpg": mimic_jpg,
    "mimic_dicom": mimic_dicom,
    "mimic_r2gen": mimic_r2gen,
    "bladder": bladder,
    "ultrasound": ultrasound,
    "chexpert_plus": chexpert_plus,
    "rexgradient": rexgradient,
    "padchest_gr": padchest_gr,
    "hub_parquet": hub_parquet,
    "own_csv": own_table,
    "own_tsv": partial(own_table, suffix="tsv", extension="jpg"),
    "own_excel": partial(own_table, suffix="xlsx", extension="tif"),
    "own_jsonl": partial(own_table, suffix="jsonl", extension="dcm"),
    "own_parquet": partial(own_table, suffix="parquet"),
}
