"""Tells English reports from others, and knows the scripts that are written without spaces."""

import re
import unicodedata
from collections.abc import Sequence

# Thai, Lao, Myanmar, Khmer, Japanese and Chinese, as the inside of a regular expression's character class.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uff66-\uff9f"

# These are common in English reports, and are no words of other languages, as "no" and "normal" are.
_ENGLISH_TEXT = """
    the and are with without within there this that which not but been from than seen noted appears shows
    left right upper lower both small large mild size clear unchanged unremarkable intact limits evidence
    findings finding disease changes lung lungs heart chest bone bones bony cardiac effusion effusions
    opacity cardiomegaly pneumonia atelectasis liver kidney breast thyroid cyst mass tissue nuclei
"""
_ENGLISH_WORDS = frozenset(_ENGLISH_TEXT.split())
_MIN_ENGLISH_SHARE = 0.05  # About a third of the words of English reports are on that list.
_MIN_WORDS = 20  # Fewer words in the Latin script may all miss the list by chance, and count as English.
_SAMPLE_SIZE = 500


def is_in_another_script(text: str) -> bool:
    """Returns whether most of a text's letters are not Latin."""
    if text.isascii():
        return False
    names = [unicodedata.name(character, "") for character in text if character.isalpha()]
    return 2 * sum(name.startswith("LATIN") for name in names) < len(names)


def are_english(reports: Sequence[str]) -> bool:
    """Returns whether a collection of reports is in English, whatever their order."""
    distinct = sorted(set(reports))
    text = " ".join(distinct[:: 1 + len(distinct) // _SAMPLE_SIZE]).lower()
    if is_in_another_script(text):
        return False
    words = re.findall(r"\b[^\W\d_]{2,}\b", text)
    english_words = sum(word in _ENGLISH_WORDS for word in words)
    return len(words) < _MIN_WORDS or english_words >= _MIN_ENGLISH_SHARE * len(words)
