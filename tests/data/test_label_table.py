"""Tables of studies that have labels and no reports."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import medreport
from medreport.data.boxes import read_boxes
from medreport.data.study_labels import study_labels
from medreport.errors import MedreportError
from medreport.metrics.labelling.rules.labeller import OBSERVATIONS


def ingested(folder, text, **options):
    """The studies of a table, with a picture made for every cell that names one."""
    for number, name in enumerate(
        cell for cell in text.replace("\n", ",").split(",") if cell.endswith(".png")
    ):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(number).integers(0, 255, (40, 40), np.uint8)).save(
            folder / name
        )
    (folder / "table.csv").write_text(text)
    return medreport.ingest(folder / "table.csv", folder / "studies.parquet", **options)


def labels_of(studies, **chosen):
    values = study_labels(studies, OBSERVATIONS, chosen or None).values
    return pd.DataFrame(values, columns=OBSERVATIONS).dropna(axis=1).to_dict("list")


NIH = """Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,View Position
a.png,Mass|Hernia,0,1,50,PA
b.png,No Finding,1,1,51,AP
c.png,Pleural_Thickening|Nodule,0,2,60,PA
d.png,,0,3,70,PA
"""


def test_nihs_own_table_is_read_in_chexperts_classes(tmp_path):
    studies = ingested(tmp_path, NIH)
    assert labels_of(studies) == {
        "No Finding": [0, 1, 0],
        "Lung Lesion": [1, 0, 1],
        "Pleural Other": [0, 0, 1],
    }
    assert studies[["patient", "view", "split"]].values.tolist() == [
        ["1", "PA", "extra"], ["1", "AP", "extra"], ["2", "PA", "extra"],
    ]  # fmt: skip
    assert "no labels" in (tmp_path / "studies.skipped.csv").read_text()
    notes = " ".join(study_labels(studies, OBSERVATIONS).notes)
    assert "(see --classes): Hernia." in notes
    assert "does not label them: Enlarged Cardiomediastinum, Cardiomegaly" in notes


def test_chexperts_own_table_keeps_uncertainty_and_finds_its_patients_in_the_paths(tmp_path):
    studies = ingested(
        tmp_path,
        "Path,Frontal/Lateral,No Finding,Edema,Fracture\n"
        "valid/patient7/study1/view1.png,Frontal,,-1.0,\n"
        "valid/patient7/study1/view2.png,Lateral,,-1.0,\n"
        "valid/patient7/study2/view1.png,Frontal,1.0,0.0,\n"
        "valid/patient8/study1/view1.png,Frontal,,1.0,\n",
    )
    assert labels_of(studies) == {"No Finding": [0, 1, 0], "Edema": [-1, 0, 1]}  # Nobody labelled Fracture.
    assert list(studies["patient"]) == ["patient7", "patient7", "patient8"]
    assert studies["views"][0] == ["frontal", "lateral"]


def test_the_user_maps_other_names_and_overrules_known_ones(tmp_path):
    wide = ingested(tmp_path, "image,PTX,smoker\na.png,yes,0\nb.png,no,1\n", classes={"ptx": "pneumothorax"})
    assert labels_of(wide) == {"Pneumothorax": [1, 0]}
    studies = ingested(tmp_path, NIH)
    assert labels_of(studies, Hernia="Fracture", Mass="none", Pleural_Thickening="none") == {
        "No Finding": [0, 1, 0], "Lung Lesion": [0, 0, 1], "Fracture": [1, 0, 0],
    }  # fmt: skip
    with pytest.raises(MedreportError, match="Cardiomegaly"):
        labels_of(studies, Hernia="Cardiomegally")


def test_commas_and_case_do_not_hide_a_label(tmp_path):
    studies = ingested(tmp_path, 'image,labels\na.png,"edema, pleural effusion"\nb.png,EDEMA\nc.png,\n')
    assert labels_of(studies) == {"Edema": [1, 1, 0], "Pleural Effusion": [1, 0, 0]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,Edema\na.png,1\nb.png,0.7\n", "row 3: 'Edema' must be 1, 0, -1 or empty"),
        ("image,age\na.png,1\n", "no column named 'report'"),
    ],
)
def test_a_table_that_is_neither_reports_nor_labels_is_refused(text, message, tmp_path):
    with pytest.raises(MedreportError, match=message):
        ingested(tmp_path, text)


def test_no_model_is_trained_to_write_from_labels(tmp_path):
    with pytest.raises(MedreportError, match="labels and no reports"):
        medreport.train("grounded", ingested(tmp_path, NIH), tmp_path / "model", size="tiny", cache=tmp_path)


def test_boxes_are_found_by_study_or_by_file_in_nihs_own_layout(tmp_path):
    studies = ingested(tmp_path, NIH)
    file = tmp_path / "BBox_List_2017.csv"
    file.write_text(
        "Image Index,Finding Label,Bbox [x,y,w,h],,,\n"
        "a.png,Mass,1,2,3,4\nc,Nodule,5,5,1,1\nz.png,Mass,1,1,1,1\n"
    )
    boxes, unplaced = read_boxes(file, studies)
    assert [(box.study, box.finding, box.corners) for box in boxes] == [
        ("a", "Mass", (1, 2, 4, 6)), ("c", "Nodule", (5, 5, 6, 6)),
    ]  # fmt: skip
    assert unplaced == 1
    file.write_text("id,finding,x,y,width,height\na,Mass,1,2,3,4\nc,Mass,1,2,0,4\n")
    with pytest.raises(MedreportError, match="row 3: a box needs"):
        read_boxes(file, studies)


def test_a_box_never_lands_on_another_image_of_a_like_name(tmp_path):
    studies = ingested(tmp_path, "id,image,labels\n1,p1/2.png,Mass\n2,p1/view.png,Mass\n3,p2/view.png,Mass\n")
    file = tmp_path / "boxes.csv"
    names = ["2.png", "2", "p2/view.jpg", "p9/view.png"]
    file.write_text(
        "id,finding,x,y,w,h,width,height\n" + "".join(f"{name},Mass,1,2,3,4,40,40\n" for name in names)
    )
    boxes, unplaced = read_boxes(file, studies)
    assert ([box.study for box in boxes], unplaced, boxes[0].corners) == (["1", "2", "3"], 1, (1, 2, 4, 6))
    for rows, message in {
        "view.png,Mass,1,2,3,4": "several images",
        "": "no boxes",
        "1,Mass,.1,.2,.3,.4": "in pixels",
    }.items():
        file.write_text(f"id,finding,x,y,w,h\n{rows}")
        with pytest.raises(MedreportError, match=message):
            read_boxes(file, studies)


def test_a_studys_rows_are_joined_and_an_unlabelled_one_is_skipped(tmp_path):
    studies = ingested(
        tmp_path,
        "id,image,Frontal/Lateral,AP/PA,label,No Finding,Edema,Cardiomegaly\n"
        "1,a.png,Lateral,,abnormal,,-1,\n1,b.png,Frontal,AP,abnormal,,,-1\n"
        "2,c.png,Frontal,PA,normal,1,,\n3,d.png,Frontal,PA,,,,\n",
    )
    assert labels_of(studies) == {"No Finding": [0, 1], "Cardiomegaly": [-1, 0], "Edema": [-1, 0]}
    assert list(studies["view"]) == ["AP", "PA"]


def test_a_list_may_have_another_name_other_marks_and_another_word_for_normal(tmp_path, caplog):
    text = f"image,finding,Befund\na.png,Pleural-Effusion/Edema.,{'Wort ' * 40}\nb.png,Healthy,\nc.png,N/A,\n"
    options = {"columns": {"labels": "finding"}}
    studies = ingested(tmp_path, text, classes={"Healthy": "No Finding"}, **options)
    assert labels_of(studies) == {"No Finding": [0, 1], "Edema": [1, 0], "Pleural Effusion": [1, 0]}
    assert "If 'Befund' holds reports" in caplog.text
    with pytest.raises(MedreportError, match="Did you mean 'Healthy'"):
        ingested(tmp_path, text, classes={"Helthy": "No Finding"}, **options)
