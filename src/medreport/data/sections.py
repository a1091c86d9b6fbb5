"""Finds the findings and the impression in a free-text radiology report."""

import difflib
import functools
import re

_ALIASES = {
    "findings": ("FINDINGS", "FINDING", "REPORT"),
    "impression": (
        "IMPRESSION",
        "IMPRESSIONS",
        "CONCLUSION",
        "CONCLUSIONS",
        "FINDINGS AND IMPRESSION",
        "FINDINGS IMPRESSION",
    ),
}
_SECTION_OF = {alias: section for section, aliases in _ALIASES.items() for alias in aliases}
_VIEW_WORDS = {
    "CHEST",
    "PORTABLE",
    "PA",
    "AP",
    "LATERAL",
    "FRONTAL",
    "VIEW",
    "VIEWS",
    "RADIOGRAPH",
    "RADIOGRAPHS",
}
_OTHERS = "history|indications?|comparisons?|technique|examination|notification|recommendations?"
_ADMINISTRATIVE = "reason|exam|clinical|study|date|read|addendum|comment|note|recommend|reference|signed"
_BARE = ("FINDINGS", "Findings", "IMPRESSION", "Impression")  # alone on a line, these need no colon

# Capitals at the start of a line. A well-known header may be in any case, or follow a sentence.
_HEADER = re.compile(
    r"(?:^[ \t]*([A-Z][A-Z ()/,&-]{1,60})"
    rf"|(?:^[ \t]*|(?<=[.] )[ ]{{0,3}})((?i:findings?|impressions?|conclusions?|{_OTHERS})) ?):(?!\d)"
    rf"|^[ \t]*({'|'.join(_BARE)})[ \t]*$"
)
_FINAL = re.compile(r"FINAL REPORT[ \t]*[\r\n]")
_RULE = "_" * 20


def parse_sections(report: str) -> tuple[str, str]:
    """The findings and the impression, each unwrapped, and empty if absent.

    Follows the choices of MIMIC-CXR's own parser: CONCLUSION and FINDINGS AND IMPRESSION are the
    impression, a view's title stands for FINDINGS, misspellings count, and the last repeat wins.
    """
    found = {"findings": "", "impression": "", "view": ""}
    section, in_findings = "other", False
    body: list[str] = []
    # Addenda come first. The last line closes the last section.
    for line in [*_FINAL.split(report)[-1].splitlines(), _RULE]:
        start = 0
        for opens, header in _headers(line):
            text = " ".join(" ".join([*body, line[start : header[0]]]).split())
            if in_findings and text and _divides(section, opens, line[slice(*header)]):
                continue
            if text:
                found[section] = text
            in_findings = opens == "findings" or (in_findings and opens == "view")
            section, body, start = opens, [], header[1]
        body.append(line[start:])
    return found["findings"] or found["view"], found["impression"]


def _divides(section: str, opens: str, header: str) -> bool:
    """Whether a header under FINDINGS is a subheading: CHEST WALL, OTHER FINDINGS, or a second view."""
    words = re.findall("[A-Z]+", header.upper())
    if opens == "view":
        return section == "view" or _VIEW_WORDS.intersection(words) == {"CHEST"}
    return opens == "findings" and len(words) > 1


def _headers(line: str) -> list[tuple[str, tuple[int, int]]]:
    """The section that each header in a line opens, and the header's span."""
    if line.lstrip().startswith(_RULE):
        return [("other", (0, len(line)))]
    if ":" not in line and line.strip() not in _BARE:
        return []
    return [(opens, h.span()) for h in _HEADER.finditer(line) if (opens := _section(h[1] or h[2] or h[3]))]


@functools.lru_cache(maxsize=4096)
def _section(header: str) -> str:
    """What a header opens. Nothing for one such as LUNGS, which divides a section and stays in its text."""
    words = re.findall("[A-Z]+", header.upper())
    if close := difflib.get_close_matches(" ".join(words), _SECTION_OF, n=1, cutoff=0.85):
        return _SECTION_OF[close[0]]
    if re.search(f"{_OTHERS}|{_ADMINISTRATIVE}", header.lower()):
        return "other"
    if "FINDINGS" in words:
        return "findings"
    return "view" if _VIEW_WORDS.intersection(words) else ""
