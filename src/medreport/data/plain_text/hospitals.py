"""Removes what hospitals' systems put around a report: HL7, RTF and HTML. Other text is returned as it is."""

import html
import re

_HL7_MESSAGE = re.compile(r"[\s\x0b]*(?:MSH|FHS|BHS)\|\^~")
_HL7_TEXT = re.compile(r"\bOBX\|[^|]*\|(?:TX|FT|ST)\|[^|]*\|[^|]*\|([^|\r\n]*)")  # It captures OBX-5.
_HL7_CHARACTERS = {"F": "|", "S": "^", "T": "&", "R": "~", "E": "\\", "H": "", "N": ""}
_HL7_ESCAPE = re.compile(
    r"\\(?:(?P<character>[FSTREHN])|X(?P<hex>(?:[0-9A-Fa-f]{2})+)"
    r"|\.(?P<command>br|sp|ce|sk|in|ti|fi|nf) ?[+-]?\d{0,3})\\"
)
# HL7 parts a report's lines by tildes. Others stand in "~5 mm", "3~5 mm", "T4~T5" and "II~III".
_CERTAIN_TILDE = re.compile(r"(?<=[\w.:])~+(?![IVX]+\b)(?=[A-Z][A-Za-z ])|(?<=[.:。：])~(?! ?\d+(?![.)] ))")
_LINE_TILDE = re.compile(r"~(?! ?[A-Z]?\d|[IVX]+\b)|(?<!\d)~(?=\d\d?[.)] )")
_ESCAPED_LINE_BREAK = re.compile(r"(?:\\r)?\\n|_x000[dD]_\n?")  # The second is Excel's.

# Only HTML's own tags are named, since <unk> is a word and "<5 mm" a size.
_ATTRIBUTES = r"""(?:\s+[\w:-]+\s*=\s*(?:"[^"<>]*"|'[^'<>]*'|[^\s<>]+))*\s*/?>"""
_INLINE = "html|body|a|b|i|u|em|strong|span|font|su[bp]|small|big|mark|img|meta|col|colgroup|t[dh]|o:p"
_BLOCKS = "p|div|pre|hr|[uod]l|li|d[td]|tr|table|thead|tbody|tfoot|caption|center|section|blockquote|h[1-6]"
_HTML_RULES = [
    (re.compile(pattern, re.IGNORECASE | re.DOTALL), replacement)
    for pattern, replacement in (
        (r"<!--.*?(?:-->|\Z)|<[!?](?:doctype|xml)[^<>]*>", ""),
        (rf"<(head|style|script){_ATTRIBUTES}.*?(?:</\1>|\Z)", ""),
        (rf"</?br{_ATTRIBUTES}", "\n"),
        # Cells, items and headings take Markdown's marks, which the labeller and the sections' parser read.
        (r"</t[dh]>", " | "),
        (rf"<li{_ATTRIBUTES}", "\n- "),
        (rf"<h[1-6]{_ATTRIBUTES}", "\n# "),
        (rf"</?(?:{_BLOCKS}){_ATTRIBUTES}", "\n\n"),
        (rf"</?(?:{_INLINE}){_ATTRIBUTES}", ""),
    )
]
_ENTITY = re.compile(r"&#?\w{1,10};")


def is_hl7_message(text: str) -> bool:
    """Returns whether a text starts as a message of HL7 version 2 does."""
    return bool(_HL7_MESSAGE.match(text))


def without_hl7(text: str) -> str:
    """Returns a text without HL7's escapes and tildes. Of a whole message, it returns the observations."""
    if is_hl7_message(text):
        text = "\n".join(_HL7_TEXT.findall(text))
    if "~" in text and _CERTAIN_TILDE.search(text):
        text = _LINE_TILDE.sub("\n", text)
    return _HL7_ESCAPE.sub(_unescape_hl7, text)


def without_rtf(text: str) -> str:
    """Returns the text of an RTF document."""
    if not text.lstrip().startswith("{\\rtf"):
        return text
    from striprtf.striprtf import rtf_to_text

    return rtf_to_text(text, errors="replace")


def without_html(text: str) -> str:
    """Returns a text without HTML's tags, and with characters in place of its entities."""
    if "<" in text:
        for pattern, replacement in _HTML_RULES:
            text = pattern.sub(replacement, text)
    return _ENTITY.sub(lambda match: html.unescape(match[0]), text)


def without_escaped_line_breaks(text: str) -> str:
    """Returns a text with line breaks where an export has spelt them out."""
    return _ESCAPED_LINE_BREAK.sub("\n", text)


# HL7 comes first, since it may carry either of the others.
STEPS = {"hl7": without_hl7, "rtf": without_rtf, "html": without_html, "escapes": without_escaped_line_breaks}


def _unescape_hl7(match: re.Match[str]) -> str:
    if match["character"]:
        return _HL7_CHARACTERS[match["character"]]
    if match["hex"]:
        data = bytes.fromhex(match["hex"])
        return data.decode("latin-1" if len(data) == 1 else "utf-8", errors="replace")
    return "\n" if match["command"] in ("br", "sp", "ce") else " "
