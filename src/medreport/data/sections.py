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

# Capitals at the start of a line. A well-known header may be in any case, or follow a sentence.
_HEADER = re.compile(
    r"(?:^[ \t]*([A-Z][A-Z ()/,&-]{1,60})"
    rf"|(?:^[ \t]*|(?<=[.] )[ ]{{0,3}})((?i:findings?|impressions?|conclusions?|{_OTHERS})) ?):(?!\d)"
    r"|^[ \t]*(FINDINGS|Findings|IMPRESSION|Impression)[ \t]*$",
    re.MULTILINE,
)
_FINAL = re.compile(r"^[ \t]*FINAL REPORT[ \t]*$", re.MULTILINE)
_RULE = re.compile(r"^[ \t]*_{20,}[ \t]*$", re.MULTILINE)


def parse_sections(report: str) -> tuple[str, str]:
    """The findings and the impression, each unwrapped, and empty if absent.

    Follows the choices of MIMIC-CXR's own parser: CONCLUSION and FINDINGS AND IMPRESSION are the
    impression, a view's title stands for FINDINGS, misspellings count, and the last repeat wins.
    """
    text = _FINAL.split(report.replace("\r\n", "\n").replace("\r", "\n"))[-1]  # addenda come first
    found = {"findings": "", "impression": "", "view": ""}
    for part in _RULE.split(text):
        headers = [(h, kind) for h in _HEADER.finditer(part) if (kind := _section(h[1] or h[2] or h[3]))]
        ends = [header.start() for header, _ in headers[1:]] + [len(part)]
        for (header, section), end in zip(headers, ends, strict=False):
            if body := " ".join(part[header.end() : end].split()):
                found[section] = body
    return found["findings"] or found["view"], found["impression"]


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
