"""Finds the findings, the impression and the indication in a free-text radiology report."""

import difflib
import functools
import re
from itertools import takewhile

from medreport.data.plain_text.hospitals import without_html

_ALIASES = {
    "findings": ("FINDINGS", "FINDING", "REPORT"),
    "impression": ("IMPRESSION", "IMPRESSIONS", "CONCLUSION", "CONCLUSIONS", "OPINION"),
    "summary": ("SUMMARY",),
}
_SECTION_OF = {alias: section for section, aliases in _ALIASES.items() for alias in aliases}
_SECTION_OF |= dict.fromkeys(("FINDINGS AND IMPRESSION", "FINDINGS IMPRESSION"), "impression")
_VIEW_WORDS = set("CHEST PORTABLE PA AP LATERAL FRONTAL VIEW VIEWS RADIOGRAPH RADIOGRAPHS".split())  # noqa: SIM905
_TITLE_WORDS = _VIEW_WORDS | {"RIBS", "WINDOW", "WINDOWS"}
_NEVER_A_TITLE = (
    "comparison|technique|notification|date|read|addendum|comment|note|recommend|reference|signed"
    "|clinical|history|indication|reason"
)
_ADMINISTRATIVE = f"{_NEVER_A_TITLE}|exam|study|procedure$"
# These words say how and when an image was taken, and not what it shows.
_TECHNIQUE = re.compile(
    rf"(?i)\b(?:(?:one|two|three|four) (?=view|image|film|projection)|(?:{'|'.join(sorted(_TITLE_WORDS))}"
    r"|single|multiple|semi|upright|erect|supine|decubitus|oblique|lat|left|right|bedside|mobile|routine"
    r"|(?:image|film|projection|ray|hour)s?|exam|examination|study|antero\w+|postero\w+|dr|am|pm"
    r"|obtained|performed|taken|acquired|submitted|provided|dated|was|were|is|are|and|of|the|on|at|in|with"
    r"|jan\w*|feb\w*|mar|march|apr\w*|may|june?|july?|aug|august|sept?|oct|nov|dec|\w+[mo]ber)\b)"
)
_REPORT_SECTIONS = (*_ALIASES, "view", "title")

_MAIN_HEADER = "findings?|impressions?|conclusions?"
_ANY_CASE_HEADER = (
    f"(?i:{_MAIN_HEADER}|history|indications?|comparisons?|technique|examination|notification"
    "|recommendations?)"
)
# These must begin with a capital, since a wrapped or running sentence may hold the same words.
_CAPITALISED_HEADER = (
    r"(?=[A-Z])(?i:clinical (?:history|indications?|information|details|data|question)"
    r"|reason for (?:the |this )?(?:exam|examination|study|request|referral)|report|opinion|summary|exam"
    rf"|(?:{_MAIN_HEADER})(?:\(s\)|(?: and | ?[/&] ?)[a-z]+)|{_ANY_CASE_HEADER})"
    rf"|(?:Overall|OVERALL|Final|FINAL|Other|OTHER|Key|KEY|Radiolog\w+|RADIOLOG\w+) "
    rf"(?=[A-Z])(?i:{_MAIN_HEADER})"
)
# A line may start with the marks of a heading or a list.
_LINE_START = r"^[ \t]*+(?:#++ *+|[-*•] ++|\d\d?[.)] ++){0,3}"
_SIGNATURE = (
    r"(?:(?:this|the) (?:\w+ ){1,2}(?:was|has been) |report )?"
    r"(?:(?:electronically|digitally) (?:signed|verified|approved|authenticated)"
    r"|(?:e-?)?(?:signed|dictated|transcribed|authori[sz]ed|finali[sz]ed|authenticated)(?: by\b|\s*+:))"
    r"|(?:reported|read|verified|approved|reviewed|interpreted) by\s*+:"
    r"|(?:(?:reporting|attending|reading|consultant) )?radiologist\s*+:|signature\s*+:"
    r"|(?:accession|mrn\b|gmc\b)\s*+(?:number|no\b|#|:|\d)|end of (?:report|impression)"
    r"|physician to physician radiology consult line|by electronically signing"
    # An attestation agrees with the report, or says nothing more. Another such sentence may hold a finding.
    r"|i(?:, .{1,60},)? have (?:(?:personally )?reviewed (?:[^.]|(?<=\bdr)\.){1,120}"
    r"\b(?:agree|concur|interpretation|th(?:e|is) report)"
    r"|personally reviewed the (?:images|exam\w*|study)(?: for this \w+)?(?:\.|$))"
).replace(" ", r"\s++")
_SENTENCE_START = (
    r"^|(?<=[.!?:])"
    # Exports also put these after a sentence that lacks its full stop.
    r"|(?<=\s)(?=(?i:electronically|accession[ a-z.#]{0,8}:))|(?<=\s\s)(?=I\s)"
)
_SIGNATURE_START = re.compile(
    rf"(?:{_SENTENCE_START})(?:[^\S\n]|[*\"“])*+(?=[A-Z])(?i:{_SIGNATURE})", re.MULTILINE
)
_SIGNATURE_MARK = "End of report"  # It stands for any signature while a report is cut into sections.
_HEADER = re.compile(
    r"(?:^|(?=[*A-Z])|(?<=[.!?])|(?<=\. ))"  # This rules out most positions cheaply.
    rf"(?:^(?P<signature>{_SIGNATURE_MARK})"
    r"|^[ \t]*+(?:#++ *+)?([A-Z][A-Z ()/,&-]{1,60}):"  # Any capitals at the start of a line count.
    r"|^[ \t]*+(?P<long>[A-Z][A-Z ()/,&-]{61,200}):"
    rf"|(?:{_LINE_START}|(?<=[.] )[ ]{{0,3}}|(?<=[.!?]))({_CAPITALISED_HEADER}|{_ANY_CASE_HEADER}) ?:"
    rf"|{_LINE_START}({_CAPITALISED_HEADER})(?:[ \t]*$| +[-–—] )"
    rf"|(?:{_LINE_START}|(?<=[.] ))(FINDINGS|IMPRESSION|CONCLUSION) +(?=[A-Z][a-z]|1[.)] )"
    rf"|(?<=\s)(?!Report|REPORT)(?P<loose>{_CAPITALISED_HEADER}) ?:)"
)
_SIGNED_OFF = re.compile(  # A name and a title end the report, after a whole sentence.
    r"(?<=\.)[ \r]*\n\s*+(?:[A-Z][\w.-]* ){1,3}[A-Z][\w-]*[,\r\n]\s*+"
    r"(?:M\.?D\.?|(?:\w+ )?Radiologist)\s*(?:GMC.*\s*)?\Z"
)
_BOLD = re.compile(r"(?i)(?<!\[)\*\*(?!\])|(?<!\w)__(?=[a-z])|(?<=[a-z:])__(?!\w)")
# A blank line, a heading or a field such as "Date:" ends a paragraph.
_PARAGRAPH_END = rf"\n\s*\n|\n[ \t]*(?:#|(?:[-*•] )?[A-Za-z][\w ]{{0,30}}:)|\b(?i:{_MAIN_HEADER}) ?:"
_SENTENCE_END = r"(?<=\w[.?])\s|\n\s*(?=[A-Z#*•-][^A-Z])"
_FINAL_REPORT = re.compile(r"FINAL REPORT[ \t]*[\r\n]")
_RULED_LINE = re.compile(r"\s*(?:_{20}|(?:-{3,}|={3,}|\*{3,})\s*$)")


def parse_sections(report: str) -> tuple[str, str]:
    """Returns a report's findings and its impression, each on one line, and empty if it is absent.

    This follows the choices of MIMIC-CXR's own parser: CONCLUSION and FINDINGS AND IMPRESSION are the
    impression, a view's title stands for FINDINGS, misspellings count, and the last repeat wins. Another
    title, such as PORTABLE CHEST EXAM or RIBS, counts only in a report with neither of those, and only if a
    sentence under it describes the image.
    """
    unwrapped = ((section, " ".join(text.split())) for section, text in _split_sections(report))
    found = {section: text for section, text in unwrapped if section != "title" or _describes_image(text)}
    summary = re.sub(r"^\d-.*", "", found.get("summary", ""))  # In CheXpert Plus the summary is a code.
    findings = found.get("findings") or found.get("view") or found.get("title", "")
    return findings, found.get("impression") or summary


def without_signature(section: str) -> str:
    """Returns the text of one section up to its signature, attestation or accession number, if it has any."""
    return _SIGNATURE_START.split(_SIGNED_OFF.sub("", section), maxsplit=1)[0].rstrip()


def parse_indication(report: str) -> str:
    """Returns the report's indication, which says why the study was asked for.

    A model may read it, so it must hold none of the findings. Only what comes before them counts. They may
    have no header, so the indication ends with its paragraph or, if the report has no findings, with its
    first sentence.
    """
    sections = _split_sections(report)
    parts = []
    has_findings = any(section in ("findings", "view") for section, _ in sections)
    for section, text in takewhile(lambda pair: pair[0] not in _ALIASES, sections):
        if section == "indication":
            end = _PARAGRAPH_END if has_findings else f"{_PARAGRAPH_END}|{_SENTENCE_END}"
            parts.append(" ".join(re.split(end, text.strip())[0].split()))
    return " ".join(dict.fromkeys(parts))


@functools.lru_cache(maxsize=1)  # A reader asks for the sections, and then for the indication.
def _split_sections(report: str) -> list[tuple[str, str]]:
    """Returns the kind and the text of each section that has any text, in order."""
    sections: list[tuple[str, str]] = []
    section = "other"
    body: list[str] = []
    in_findings = False
    for line in [*_plain_lines(report), _SIGNATURE_MARK]:  # The mark closes the last section.
        start = 0
        for header in _HEADER.finditer(line):
            name = header[header.lastindex or 0]
            next_section = _section_opened_by(header, name, section)
            if not next_section:
                continue
            text = "\n".join([*body, line[start : header.start()]])
            if text.strip():
                if _is_running_text(header, section, next_section):
                    continue
                if in_findings and _is_subheading(section, next_section, name):
                    continue
                sections.append((section, text))
            if name.upper().endswith(("REPORT", "OPINION")) and next_section in dict(sections):
                next_section = "other"  # A repeat is something like "Report: final" or "Second opinion".
            in_findings = next_section == "findings" or (in_findings and next_section == "view")
            section = next_section
            body = []
            start = header.end()
        body.append(line[start:])
    return sections


def _plain_lines(report: str) -> list[str]:
    """Returns the lines of the final report without markup, and with a mark before each signature."""
    final = _FINAL_REPORT.split(report)[-1]  # Any addenda come before it.
    without_markup = _BOLD.sub("", without_html(final))
    text = "\n".join(_SIGNED_OFF.sub("", without_markup).splitlines())
    lines = []
    for line in _SIGNATURE_START.sub(f"\n{_SIGNATURE_MARK} ", text).splitlines():
        if _RULED_LINE.match(line):
            # A line of underscores is for signing on. The others only underline or separate.
            line = _SIGNATURE_MARK if "_" in line else ""
        lines.append(line)
    return lines


def _section_opened_by(header: re.Match[str], name: str, section: str) -> str:
    """Returns the section that a header opens after `section`, or nothing if it stays in the text."""
    if header["signature"]:
        return "other"
    next_section = "" if header["long"] else _classify_header(name)
    may_be_title = next_section == "other" or (not next_section and section not in _REPORT_SECTIONS)
    return "title" if may_be_title and _is_title(name) else next_section


def _is_title(header: str) -> bool:
    """Returns whether a header names this examination, as CHEST STUDY does and PRIOR CHEST STUDY does not."""
    names_examination = not _TITLE_WORDS.isdisjoint(re.findall("[A-Z]+", header.upper()))
    return names_examination and not re.search(f"{_NEVER_A_TITLE}|^prior|^previous", header.lower())


def _describes_image(text: str) -> bool:
    """Returns whether a whole sentence of the text says more than a date or the technique does."""
    sentences = re.split(r"\.(?!\S)", text)[:-1]
    return any(re.search(r"[^\W\d_]{3}", _TECHNIQUE.sub("", sentence)) for sentence in sentences)


def _is_running_text(header: re.Match[str], section: str, next_section: str) -> bool:
    """Returns whether an apparent header, in mid-sentence or after a bullet, is only part of the text."""
    if header["signature"] or not (header["loose"] or header[0].lstrip().startswith(("- ", "* ", "• "))):
        return False
    is_upper_case = (header["loose"] or "").isupper()
    return next_section == section or (
        section in _ALIASES and next_section != "impression" and not is_upper_case
    )


def _is_subheading(section: str, next_section: str, header: str) -> bool:
    """Returns whether a header under FINDINGS is a subheading, such as CHEST WALL or a second view."""
    words = re.findall("[A-Z]+", header.upper())
    if next_section == "view":
        return section == "view" or _VIEW_WORDS.intersection(words) == {"CHEST"}
    return next_section == "findings" and len(words) > 1  # An example is OTHER FINDINGS.


@functools.lru_cache(maxsize=4096)
def _classify_header(header: str) -> str:
    """Returns the kind of section that a header opens, or "" for a subheading such as LUNGS."""
    words = re.findall("[A-Z]+", header.upper().replace("(S)", ""))
    if close := difflib.get_close_matches(" ".join(words), _SECTION_OF, n=1, cutoff=0.85):
        return _SECTION_OF[close[0]]
    if {"CLINICAL", "HISTORY", "INDICATION", "INDICATIONS", "REASON"}.intersection(words[:2]):
        return "other" if {"CORRELATION", "NOTIFICATION", "RECOMMENDATION"} & set(words) else "indication"
    if any(word in _ALIASES["impression"] for word in words):
        return "impression"
    if words[0] != "FINDINGS" and re.search(_ADMINISTRATIVE, header.lower()):
        return "other"
    if "FINDINGS" in words:
        return "findings"
    return "view" if _VIEW_WORDS.intersection(words) else ""
