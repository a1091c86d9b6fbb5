"""Removes what hospitals' systems put around a report: HL7, RTF and HTML. Other text is returned as it is."""

import html
import re
from contextlib import suppress
from html.entities import html5

from medreport.errors import MedreportError

_HL7_MESSAGE = re.compile(r"[\s\x0b]*(?:MSH|FHS|BHS)\|\^~")
_HL7_TEXT = re.compile(r"\bOBX\|[^|]*\|(?:TX|FT|ST)\|[^|]*\|[^|]*\|([^|\r\n]*)")  # It captures OBX-5.
_HL7_CHARACTERS = {"F": "|", "S": "^", "T": "&", "R": "~", "E": "\\", "H": "", "N": ""}
_HL7_ESCAPE = re.compile(
    r"\\(?:(?P<character>[FSTREHN])|X(?P<hex>(?:[0-9A-Fa-f]{2})+)"
    r"|\.(?P<command>br|sp|ce|sk|in|ti|fi|nf) ?[+-]?\d{0,3})\\"
)
# HL7 parts a report's lines by tildes. Others mean "about" or "to", as in "~5 mm" and "mild~moderate".
_TILDE = re.compile(r"(?<![^\W_])([^\W_]*+)([.:。：)]?)~++(?=(\d\d?[.)] |[^\W_]*))")
_END_OF_RANGE = re.compile(
    r"(?i)[ivx]+|[a-z]|minimal|mild|moderate|severe|small|medium|large|upper|mid|middle|lower"
    r"|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
)
_ESCAPED_LINE_BREAK = re.compile(r"(?:\\r)?\\n|_x000[dD]_\n?")  # The second is Excel's.

# Only HTML's own tags are named, since <unk> is a word and "<5 mm" a size.
_ATTRIBUTES = r"(?:\s++(?:[\w:-]++\s*+=|(?:nowrap|border|noshade|compact|hidden)\b)[^<>]*+)?\s*+/?>"
_INLINE = (
    "html|head|body|link|a|b|i|u|em|strong|span|font|su[bp]|small|big|mark|img|meta|col|colgroup|t[dh]|o:p"
)
_BLOCKS = "p|div|pre|hr|[uod]l|li|d[td]|tr|table|thead|tbody|tfoot|caption|center|section|blockquote|h[1-6]"
_HTML_RULES = [
    (re.compile(pattern, re.IGNORECASE | re.DOTALL), replacement)
    for pattern, replacement in (
        (r"<!--.*?(?:-->|\Z)|<[!?](?:doctype|xml)[^<>]*>", ""),
        (rf"<(title|style|script){_ATTRIBUTES}.*?(?:</\1>|\Z)", ""),
        (rf"</?br{_ATTRIBUTES}", "\n"),
        # Cells, items and headings take Markdown's marks, which the labeller and the sections' parser read.
        (r"</t[dh]>", " | "),
        (rf"<li{_ATTRIBUTES}", "\n- "),
        (rf"<h[1-6]{_ATTRIBUTES}", "\n# "),
        (rf"</?(?:{_BLOCKS}){_ATTRIBUTES}", "\n\n"),
        (rf"</?(?:{_INLINE}){_ATTRIBUTES}", ""),
    )
]
_ENTITY = re.compile(r"&(#\d{1,7};|#[xX][0-9a-fA-F]{1,6};|\w{2,30};)")
_RTF_START = re.compile(r"(?=\{\\rtf)")
_RTF_DELETED = re.compile(r"\{[^{}]*?\\deleted(?![a-z0])[^{}]*+\}")  # Tracked changes keep deleted text.


def is_hl7_message(text: str) -> bool:
    """Returns whether a text starts as a message of HL7 version 2 does."""
    return bool(_HL7_MESSAGE.match(text))


def without_hl7(text: str) -> str:
    """Returns a text without HL7's escapes and tildes. Of a whole message, it returns the observations."""
    if is_hl7_message(text):
        text = "\n".join(_HL7_TEXT.findall(text)).replace("~", "\n")
    elif "~" in text:
        text = _TILDE.sub(_break_at_tilde, text)
    return _HL7_ESCAPE.sub(_unescape_hl7, text)


def without_rtf(text: str) -> str:
    """Returns the text of an RTF document."""
    if not text.lstrip().startswith("{\\rtf"):
        return text
    from striprtf.striprtf import rtf_to_text

    try:
        if text.count("\\fcharset") > text.count(";"):  # The library would take minutes to give up on it.
            raise ValueError("A font's entry has no end.")
        documents = _RTF_START.split(_RTF_DELETED.sub("", text.strip()))
        plain = "\n".join(rtf_to_text(document, errors="replace") for document in documents if document)
    except (LookupError, TypeError, ValueError) as error:
        raise MedreportError("its RTF is damaged. Export it again, or as plain text") from error
    # RTF spells a character such as an emoji as two halves.
    return plain.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def without_html(text: str) -> str:
    """Returns a text without HTML's tags, and with characters in place of its entities."""
    if "<" in text:
        for pattern, replacement in _HTML_RULES:
            text = pattern.sub(replacement, text)
    return _ENTITY.sub(_unescape_entity, text)


def without_escaped_line_breaks(text: str) -> str:
    """Returns a text with line breaks where an export has spelt them out."""
    return _ESCAPED_LINE_BREAK.sub("\n", text)


# HL7 comes first, since it may carry either of the others.
STEPS = {"hl7": without_hl7, "rtf": without_rtf, "html": without_html, "escapes": without_escaped_line_breaks}


def _unescape_entity(match: re.Match[str]) -> str:
    """Returns an entity's character. `html.unescape` alone would find `&cent` in "PA&centered;"."""
    return html.unescape(match[0]) if match[1].startswith("#") else html5.get(match[1], match[0])


def _break_at_tilde(match: re.Match[str]) -> str:
    """Returns the text before a tilde, with a line break in its place if it stands between two lines."""
    before, punctuation, after = match.groups()
    if after[:1].isdigit():
        is_break = after.endswith(" ") and bool(punctuation or before.isalpha())  # It is a list's number.
    elif punctuation:
        is_break = True
    else:
        is_range = all(end[-1:].isdigit() or _END_OF_RANGE.fullmatch(end) for end in (before, after))
        is_break = bool(before and after) and after.isascii() and before.isascii() and not is_range
    return f"{before}{punctuation}\n" if is_break else match[0]


def _unescape_hl7(match: re.Match[str]) -> str:
    if match["character"]:
        return _HL7_CHARACTERS[match["character"]]
    if match["hex"]:
        data = bytes.fromhex(match["hex"])
        with suppress(UnicodeDecodeError):
            return data.decode()
        return data.decode("latin-1")
    return "\n" if match["command"] in ("br", "sp", "ce") else " "
