import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from medreport.data.plain_text.unwrapper import Unwrapper
from medreport.errors import MedreportError

REPORT = "No pneumothorax.\nSmall left effusion."
FIRST, SECOND = REPORT.split("\n")
WRAPPED = {
    "hl7": [
        rf"{FIRST}\.br\{SECOND}",
        rf"{FIRST}\X0D0A\{SECOND}",
        rf"\H\{FIRST}\N\\.sp 1\{SECOND}",
        f"{FIRST}~{SECOND}",
        f"MSH|^~\\&|RIS|A\rPID|1||7||Doe\rOBX|1|TX|GDT||{FIRST}|||F\rOBX|2|NM|x||3\rOBX|3|FT|GDT||{SECOND}",
    ],
    "rtf": [
        rf"{{\rtf1\ansi{{\fonttbl{{\f0 Times;}}}}{{\*\generator Word;}}\f0 {FIRST}\par {{\b {SECOND}}}}}"
    ],
    "html": [
        f'<!DOCTYPE html><head><style>p {{top: 0}}</style></head><span id="a b">{FIRST}</span><br/>{SECOND}',
        f"<head><title>Edema</title><body><font nowrap>{FIRST}<br>{SECOND}",
        f"<!-- edema --><B>No</B>&nbsp;pneumothorax&#46;<BR>{SECOND}",
    ],
    "escapes": [rf"{FIRST}\n{SECOND}", f"{FIRST}_x000D_\n{SECOND}"],
    "reasoning": [
        f"<think>A mass?</think>\n\n{REPORT}",
        f"A mass? No, a vessel.\n</think>\n{REPORT}",
        f"<unused94>thought\nA mass?<unused95>{REPORT}",
        f"<|begin_of_thought|>A mass?<|end_of_thought|>{REPORT}",
        f"<think>A mass? <answer>{REPORT}",
        f"{REPORT} <thinking>A mass, perh",
        f"<|channel|>analysis<|message|>A mass?<|channel|>final<|message|>{REPORT}",
    ],
    "prompt": [
        f"[INST] Any edema? [/INST] {REPORT}",
        f"USER: <image>\nAny edema? ASSISTANT: {REPORT}",
        f"system\nYou are a radiologist.\nuser\nAny edema?\nassistant\n{REPORT}",
        f"<image>\nAny edema? ASSISTANT: {REPORT}",
        f"User:<image>Any edema?\nAssistant: {REPORT}",
        f"user\n\nAny edema?assistant\n\n{REPORT}",
        f"user\nAny edema?\nmodel\n{REPORT}",
        f"<|im_start|>user\nAny edema?<|im_end|>\n<|im_start|>assistant\n{REPORT}",
        f"### Instruction: Any edema?\n### Response: {REPORT}",
    ],
    "boxes": [
        f"<obj>{FIRST}</obj>\n<obj>{SECOND}<box><x1><y2><x30><y40></box></obj>",
        f"{FIRST}\nSmall <ref>left effusion</ref><box>(10,20),(30,40)</box>.",
        f"{FIRST}\n<loc0012><loc0950>{SECOND}",
    ],
    "tokens": [
        f"startseq {REPORT} endseq",
        f"<s>{REPORT}</s><pad><pad>",
        f"<answer>{REPORT}</answer><|eot_id|>",
    ],
    "json": [
        json.dumps({"reasoning": "A mass?", "Findings": FIRST, "impression": SECOND, "confidence": 0.9}),
        f"Here it is:\n```json\n{json.dumps({'result': {'report': [FIRST, SECOND]}})}\n```\nAnything else?",
        json.dumps({"findings": REPORT})[:-2],
        json.dumps([{"role": "user", "content": "Any edema?"}, {"role": "assistant", "content": REPORT}]),
        f"```\n{REPORT}\n```",
        f"```{REPORT}```",
        "Here is the report: " + repr({"report": {"text": REPORT, "confidence": 0.9}, "normal": False}),
    ],
}


@pytest.mark.parametrize(
    ("kind", "text"), [(kind, text) for kind, texts in WRAPPED.items() for text in texts]
)
def test_each_wrapping_leaves_the_report_and_is_named(kind, text):
    unwrapper = Unwrapper()
    assert unwrapper(text, 1) == REPORT
    assert unwrapper.kinds == [kind]


@pytest.mark.parametrize(
    "text",
    [
        "A nodule of <5 mm, and one of >8 mm.  Two spaces stay.\r\n",
        "The gap is <a centimetre and >3 mm. T<b and b>c.",
        "A <unk> effusion, <XXXX> and [**2101-3-4**].",
        "Nodule.~5 mm. ~3 cm above the carina, at T4~T5; grade II~III, 3~5 mm, mild~moderate.",
        "结节约3~5mm，少~中量积液。",
        "System: Ysio\nFINDINGS: Large right pneumothorax.\nPhysician assistant: J. Doe",
        "## Findings\nLarge right effusion.\n### Response:\nStable disease.",
        "No mild~Moderate effusion at Th11~Th12 since Jan~Mar, grade A~B. PA&centered;",
        '{"findings": [{"finding": "pneumothorax", "present": false}]}',
        'A right effusion is seen. In short:\n```json\n{"answer": "abnormal"}\n```',
        "<td" + ' a="b"' * 40,
        "R&D and A&E; AT&T; see C:\\Temp\\1.",
        "Assistant: Dr. Lee\nA new model\nof pacemaker.",
        '{"pneumothorax": "no", "effusion": "left"}',
        "Subsequent views; sequelae of trauma. # of views: 2.",
    ],
)
def test_text_without_wrapping_stays_as_it_is(text):
    unwrapper = Unwrapper()
    assert unwrapper(text, 1) == text
    assert unwrapper.describe() == ""


def test_html_inside_hl7_and_characters_of_other_languages():
    assert Unwrapper()(r"<b>Gr\XF6\\XC39F\e</b> \T\lt;5 mm", 1) == "Größe <5 mm"
    assert Unwrapper()(r"{\rtf1\ansi\ansicpg936 \'d5\'fd\'b3\'a3}", 1) == "正常"
    assert Unwrapper()(r"{\rtf1\ansi ni\'f1o \u27491?}", 1) == "niño 正"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("no pneumothorax~small left effusion~1. Stable", "no pneumothorax\nsmall left effusion\n1. Stable"),
        ('{"lungs": "Pneumothorax.", "impression": "As above."}', "lungs: Pneumothorax.\nAs above."),
        (r"{\rtf1 A {\deleted large }mass.}{\rtf1 Noted \u-10179?\u-8704?}", "A mass.\nNoted 😀"),
    ],
)
def test_nothing_of_the_report_is_lost(text, expected):
    assert Unwrapper()(text, 1) == expected


@pytest.mark.parametrize("text", [r"{\rtf1\ansi\uc x}", r"{\rtf1{\fonttbl" + r"\f1\fcharset0 " * 150 + "}}"])
def test_damaged_rtf_is_refused_with_its_row(text):
    with pytest.raises(MedreportError, match="row 7: its RTF is damaged"):
        Unwrapper()(text, 7)


def test_each_report_is_counted_once():
    unwrapper = Unwrapper()
    for report, text in [(1, "<p>a</p>"), (1, "<p>b</p>"), (2, "<p>c</p></s>"), (3, "d")]:
        unwrapper(text, report)
    assert unwrapper.describe() == "HTML from 2 reports and special tokens from 1 report"


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(
        st.sampled_from([piece for texts in WRAPPED.values() for text in texts for piece in text.split(" ")])
    )
)
def test_broken_wrapping_gives_text_that_can_be_stored_or_a_named_error(pieces):
    with suppress(MedreportError):
        text = Unwrapper()(" ".join(pieces), 1)
        assert text.encode().decode() == text
