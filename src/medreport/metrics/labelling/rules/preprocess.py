"""Undoes a report's layout, and cuts it into sentences of lower-case tokens.

Markup goes, wrapped lines are joined, and each item of a list stands alone.
"""

import re
import unicodedata
from collections.abc import Callable

from medreport.data.plain_text import hospitals

_ANSWER = r"(?:yes|no|none|nil|absent|present|negative|positive)"
# These apply in order, after the markup of hospitals' systems is gone.
_MARKUP = [
    (re.compile(pattern, re.IGNORECASE | re.MULTILINE), replacement)
    for pattern, replacement in (
        # Invisible characters and colour codes go, and all ways to break a line become one.
        (r"\xad[ \r]{0,2}\n ?|[\xad\u200b-\u200f\u2060\ufeff\ufe0f]|\x1b\[[\d;]{0,20}m", ""),
        (r"\r\n?", "\n"),
        # Bullets become Markdown's.
        (r"[•◦▪●○■‣►➢\uf0b7]|·(?!\d)|(?<=\w) \*(?= \w)", "\n- "),
        # Tick boxes, and answers that are written as signs, become words.
        (rf"(?:\[ ?\]|☐) ?{_ANSWER}\b", ""),
        (r"\[ ?\]|[☐✗✘❌]", " no "),
        (r"\( ?[-−] ?\)|(?<!\w)-ve\b", " negative "),
        (r"\[x\]|[☑☒✓✔✅]", " yes "),
        (rf"(?:\?|\.{{3,80}}|(?<=\w)\t)(?=[\s*]{{0,4}}{_ANSWER}\b(?! \w))", ":"),
        (r"(?<=[:|=])[ \"*]{0,4}(?:0(?:\.0)?|n|-|false)(?=[ \"*]{0,4}(?:[|,;}]|\.?$|\. ))", " no"),
        # A question ends its sentence, "[2]" and "#2" open an item, and "rib #" is a fracture.
        (r"(?<=\w)\?(?=\s)", "?."),
        (r"\[\d\d?\]|#\d\d?\b(?! ?(?:st|nd|rd|th))", "\n- "),
        (r"(?<=\brib) ?#|#(?= ?(?:rib|clavic|left|right))(?<=\w #)", " fracture "),
    )
]

# These describe the lines of a report.
_PLAIN_PROSE = re.compile(r"[A-Za-z][A-Za-z\d .,;/']*")
_FULL_STOP = re.compile(r"\.(?!\d)")
_LIST_MARK = re.compile(
    r"\s*(?:[-–—+>]+|\*(?=\s|[^*]*$)|#+|\||\(?\d{1,2}(?:[.):](?!\d)|-(?= ))|\(?(?:[a-hA-H]|[ivx]+)[.)] )"
)
_HEADING = re.compile(r"\s*#.*|[^a-zA-Z]{0,8}\*\*[^*]+\*\*\s*")
_FIELD_NAME = re.compile(r"[*_\"]{0,3}[^\W\d][\w /&(),-]{0,40}[*_\"]{0,3}(?::(?!\d\d)| [|=] )")
_BARE_ANSWER = re.compile(
    rf"(?i)\W*(?:{_ANSWER}|(?:none|not) \w+|enlarged|widened|normal|resolved|removed)\W*"
)

# These tell whether a line break lies inside a sentence. Some devices' names have a capital anywhere.
_CAPITALISED_WORD = re.compile(r"[*_\"]*(?!Swan|Kerley|Port\b|Dob|Hickman|Pleur[xX])(?:[A-Z][a-z]|A [a-z])")
_UNFINISHED_END = re.compile(
    r"(?i)(?:[,/(]|(?<![:|=–-] )(?<!\* )\b(?:no|not)|\b(?:an?|the|and|n?or|of|for|to|in|on|at|by|with|without"
    r"|from|than|is|are|was|were|be|been|has|have|may|might|could|can|cannot|any|but|vs|versus|longer))$"
)
_ADJECTIVE_END = re.compile(
    r"(?i)\b(?!normal|clear|bilaterally)(?:\w+(?:al|ar|ic|ac|ary|ous|ive|ly)|acute|large|small|new|rib"
    r"|chest|overt|definite|significant|displaced|airspace|sided|(?<!on the )(?:left|right))$"
)
_CONTINUING_WORD = re.compile(
    r"(?i)(?:and|n?or|of|for|to|in|on|at|with|is|are|was|were|be|been|has|have|may|can|cannot|which|that|seen"
    r"|noted|identified|suggest\w*|concerning|suspicious|worrisome|consistent|compatible|versus|vs)\b"
)
_LAST_LIST_ITEM = re.compile(r"\s*n?or ")
_OPENING_WORD = re.compile(r"(?i)(?:there|small|large|mild|moderate|severe|stable|left|right|bilateral)\b")
_CLOSING_WORD = re.compile(r"(?i)(?<!ly )\b(?:seen|identified|evident)$")
_MIN_MARGIN = 30  # No report is taken to be wrapped at fewer characters.
_LONG_LINE = 60  # A line of so many characters may have been cut, whatever the margin.

# These cut a line into tokens.
_TOKEN = re.compile(r"[^\W\d_]+|\d+|[.,;:!?/()|&]|(?<!\S)-|-(?!\S)")
_DASH = re.compile(r"[–—=→]|--+|->")
_GREATER_THAN = re.compile(r" > ?(?=\d)")
_CONTRACTION = re.compile(r"n ?['’] ?t\b")
_REWRITTEN_SIGN = re.compile(r"[-–—=→>'’]")  # Each of the last three patterns needs one of these.
# These run on tokens joined by single spaces, so that a report's own spacing cannot matter.
_ABBREVIATION_OR_DECIMAL = re.compile(
    r"\b(?=\w++ \.)(\d+(?= \. \d)|vs|dr|approx|e \. g|[ei]|pl|pulm|poss|susp|sig|evid|mod|neg(?= \. for)"
    r"|(?<!the )(?<!on )(?:[lr]t?|bilat)(?= \. (?:pl|eff|ptx|pn|rib|bas|api))) \."
)
_BRACKETS_OR_ITEM_NUMBER = re.compile(r"(\( [^()]{4,200} \))|(?:\( )?\b(?:\d\d?|[a-e]|i+) \)")
# An aside would break a listed phrase, as in "cannot, however, be excluded".
_ASIDE = re.compile(
    r"\b(cannot|not|may|might|could|exclude|rule out) , [a-z ]{1,30} ,"
    r"| , (?:however|though) ,(?= (?:is|are|has|can|may))"
)


def split_lines(report: str, is_header: Callable[[str], object] = lambda line: False) -> list[str]:
    """Returns the report as lines that no sentence runs across, without markup or list marks.

    A heading is put before each of its items. So "No sign of:" above a list of "edema" and "effusion" gives
    "No sign of: edema" and "No sign of: effusion". `is_header` knows the headings that have no colon.
    """
    if _PLAIN_PROSE.fullmatch(report) and ".." not in report:
        return [report]
    for step in hospitals.STEPS.values():
        report = step(report)
    text = unicodedata.normalize("NFKC", report)
    for pattern, replacement in _MARKUP:
        text = pattern.sub(replacement, text)
    rows = text.splitlines()
    # Prose is taken to be wrapped at the width of its longest row.
    margin = max(_MIN_MARGIN, *map(len, rows)) if _FULL_STOP.search(text) else _LONG_LINE

    lines: list[str] = []
    previous = ""  # It is the text of the latest row that had any.
    heading = heading_mark = ""  # These are of the heading that the current row may stand under.
    item_mark: str | None = None  # It is the list mark of that heading's items, once the first is read.
    for index, row in enumerate(rows):
        mark, content = _split_list_mark(row)
        if not content:
            continue
        is_markdown_heading = bool(_HEADING.fullmatch(row))
        may_be_item = mark != heading_mark if mark else not _FIELD_NAME.match(content)
        may_continue = bool(previous) and not mark
        if heading and item_mark is None and may_be_item and not is_markdown_heading:
            item_mark = mark  # The first item joins the heading's own line.
            lines[-1] += f" {content}"
        elif may_continue and _BARE_ANSWER.fullmatch(content) and not previous.endswith("."):
            lines[-1] += f" {content}"
        elif may_continue and not is_markdown_heading and _is_wrapped(previous, content, rows, index, margin):
            lines[-1] += f" {content}"
            previous = content
            continue
        elif mark and mark == item_mark:
            lines.append(f"{heading} {content}")
        else:
            lines.append(content)
            heading, item_mark = "", None
        previous = content

        suffix = _heading_suffix(content, is_markdown_heading, is_header)
        if suffix is not None:
            lines[-1] += suffix
            heading, heading_mark, item_mark = content + suffix, mark, None
    return lines


def split_sentences(line: str) -> list[str]:
    """Returns a line's sentences in lower case, with their words and punctuation parted by single spaces.

    "No pl. effusion. A 1.5 cm mass, left." gives "no pl effusion" and "a 1 5 cm mass , left".
    """
    text = " ".join(unicodedata.normalize("NFKC", line).casefold().split())
    if _REWRITTEN_SIGN.search(text):
        text = _DASH.sub(" - ", _CONTRACTION.sub(" not", _GREATER_THAN.sub(" over ", text)))
    text = " ".join(_TOKEN.findall(text))
    text = _ABBREVIATION_OR_DECIMAL.sub(lambda match: match[1].replace(" .", ""), text)
    if ")" in text:  # "2)" opens an item, and so ends a sentence, unless it closes a bracket.
        text = _BRACKETS_OR_ITEM_NUMBER.sub(lambda match: match[1] or ".", text)
    if "," in text:
        text = _ASIDE.sub(r"\1", text)
    return [sentence for part in re.split(r"[.!]", text) if (sentence := part.strip())]


def _split_list_mark(row: str) -> tuple[str, str]:
    """Returns a row's list mark, or "", and its text. Every number or letter is 1, so "2)" equals "3)"."""
    mark = _LIST_MARK.match(row)
    if not mark:
        return "", row.strip()
    return re.sub(r"\w+", "1", mark[0]), row[mark.end() :].strip()


def _heading_suffix(text: str, is_markdown_heading: bool, is_header: Callable[[str], object]) -> str | None:
    """Returns what to append to a heading to part it from its items, or None if `text` is no heading."""
    if len(text) >= _LONG_LINE:
        return None
    if text.rstrip("*_ ").endswith(":"):
        return ""
    if is_header(text):
        return ":"
    # A bar, unlike a colon, leaves "**Cardiomegaly**" a finding where no answer follows.
    return " |" if is_markdown_heading else None


def _is_wrapped(previous: str, text: str, rows: list[str], index: int, margin: int) -> bool:
    """Returns whether `text`, which is that of `rows[index]`, carries on the sentence of `previous`.

    The first rule that applies decides. docs/labellers.md lists them.
    """
    ending = previous[-30:]
    is_capitalised = bool(_CAPITALISED_WORD.match(text))
    if _FIELD_NAME.match(text) and (is_capitalised or ":" in previous or not text[0].islower()):
        return False
    is_in_list = any(map(_LAST_LIST_ITEM.match, rows[index : index + 2]))
    if _UNFINISHED_END.search(ending) or (is_in_list and text[0].islower()):
        return True
    row_above = rows[index - 1]
    if is_capitalised or not row_above.strip():
        return False
    has_opening_word = bool(_OPENING_WORD.match(text))
    if has_opening_word and _CLOSING_WORD.search(ending):
        return False
    # A row was cut if the next word would have passed the margin. A sentence seldom ends in an adjective.
    reached_margin = len(previous) >= _LONG_LINE or len(row_above) + len(text.split()[0]) >= margin
    if reached_margin or _ADJECTIVE_END.search(ending) or _CONTINUING_WORD.match(text):
        return True
    if has_opening_word and (text[0].isupper() or previous.islower()):
        return False
    if text[0].isupper() and not previous.isupper():
        return False
    return bool(_FULL_STOP.search(text)) or (text[0].islower() and not previous.islower() and "," in text)
