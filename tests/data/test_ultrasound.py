"""The ultrasound set's three organs, and jieba with a dictionary of terms."""

import json
from pathlib import Path

import jieba
import layouts
import pytest
from projects import Project

from medreport.data.vocabulary import Vocabulary
from medreport.data.words import get_splitter
from medreport.errors import MedreportError
from medreport.project.in_process import run_pipeline


def test_a_folder_of_several_organs_needs_a_choice(raw, read):
    fields = layouts.ultrasound(raw)
    layouts.ultrasound(raw, "breast", "Mammary")
    with pytest.raises(MedreportError, match="Choose a format: ultrasound_thyroid, ultrasound_breast"):
        read(fields)
    for choice in ({"format": "ultrasound_breast"}, {"path": str(raw / "new_Mammary2.json")}):
        studies = read(fields | choice)
        assert {Path(image).parent.name for images in studies.images for image in images} == {
            "Mammary_report"
        }
        assert {len(images) for images in studies.images} == {2}


@pytest.mark.parametrize("key", ["uid", "finding"])
def test_an_entry_with_a_missing_value_is_skipped(raw, read, key):
    fields, file = layouts.ultrasound(raw), raw / "new_Thyroid2.json"
    splits = json.loads(file.read_text("utf-8-sig"))
    everyone = {str(entry["uid"]) for entries in splits.values() for entry in entries}
    spoilt = {str(entry["uid"]) for entry in splits["train"][:3]}
    for entry, missing in zip(splits["train"], (None, float("nan"), "N/A"), strict=False):
        entry[key] = missing
    file.write_text(json.dumps(splits))
    assert set(read(fields)["id"]) == everyone - spoilt


def test_a_bare_list_of_entries_is_refused(raw, read):
    fields = layouts.ultrasound(raw)
    (raw / "new_Thyroid2.json").write_text("[]")
    with pytest.raises(MedreportError, match="lists named train, val and test"):
        read(fields)


def test_a_dictionary_splits_as_in_jieba_itself_and_changes_the_signature(tmp_path):
    text, terms = "见紫回声团，边界清晰。", tmp_path / "terms.txt"
    terms.write_text("紫回声团\r\n", "utf-8-sig")
    own = jieba.Tokenizer()
    own.tmp_dir = str(tmp_path)
    own.load_userdict(str(terms))
    plain, with_terms = get_splitter("jieba"), get_splitter(f"jieba:{terms}")
    assert plain(text) != with_terms(text) == own.lcut(text)
    assert plain.signature != with_terms.signature
    with pytest.raises(MedreportError, match=r"dictionary absent\.txt: No such file"):
        get_splitter("jieba:absent.txt")


def test_a_project_finds_the_dictionary_and_its_vocabulary_needs_no_file(tmp_path, monkeypatch):
    fields = layouts.ultrasound(tmp_path / "raw")
    project = Project(tmp_path / "project")
    project.keep("constant")
    project.edit({"dataset": "ultrasound_thyroid", "datasets.ultrasound_thyroid.path": fields["path"]})
    monkeypatch.chdir(project.folder)
    run_pipeline(until="vocab")
    (tmp_path / "raw/key_technical_words.txt").unlink()
    stored = Path("data/ultrasound_thyroid/text/vocabulary.json")
    vocabulary = Vocabulary.load(stored, with_splitter=True)
    assert "紫回声团" in vocabulary.tokens
    assert "紫回声团" in vocabulary.splitter("见紫回声团")
    assert str(tmp_path) not in stored.read_text("utf-8")
