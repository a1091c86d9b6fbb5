"""Tells English reports from others, and knows the scripts that are written without spaces."""

import re
import unicodedata
from collections.abc import Sequence

# Thai, Lao, Myanmar, Khmer, Japanese and Chinese, as the inside of a regular expression's character class.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uff66-\uff9f"

# Many languages share words such as "pneumothorax", so their denials and commonest words give them away.
_FOREIGN_TEXT = """
    kein keine keinen keiner nicht ohne und mit der das ein eine rechts links rechtsseitig linksseitig
    pas sans aucun aucune avec du des une droit droite gauche
    sin con del derecho derecha izquierdo izquierda hay sem nao direito direita esquerdo esquerda
    senza nessun nessuna di destro destra sinistro sinistra geen niet zonder een van
    ingen inget ikke och bez brak yok
"""
FOREIGN_WORDS = frozenset(_FOREIGN_TEXT.split())
# In one English report these may be abbreviations, but a whole data set seldom has many of them.
_WEAKER_FOREIGN_TEXT = "de el en es la las los le les se y il da em im die den zu bei het dan tidak dalam tak"
_ANY_FOREIGN_WORDS = FOREIGN_WORDS.union(_WEAKER_FOREIGN_TEXT.split())
_MIN_FOREIGN_SHARE = 0.05  # In other languages, several times as many words are on the lists or have accents.
_SAMPLE_SIZE = 500


def is_in_another_script(text: str) -> bool:
    """Returns whether most of a text's letters are not Latin."""
    if text.isascii():
        return False
    names = [unicodedata.name(character, "") for character in text if character.isalpha()]
    return 2 * sum(name.startswith("LATIN") for name in names) < len(names)


def are_english(reports: Sequence[str]) -> bool:
    """Returns whether a collection of reports shows no sign of another language, whatever their order."""
    text = " ".join(sorted(reports)[:: 1 + len(reports) // _SAMPLE_SIZE]).lower()
    if is_in_another_script(text):
        return False
    words = re.findall(r"[^\W\d_]+", unicodedata.normalize("NFKC", text))
    foreign_words = sum(word in _ANY_FOREIGN_WORDS or not word.isascii() for word in words)
    return foreign_words <= max(1, _MIN_FOREIGN_SHARE * len(words))  # One may be a name, such as Sjögren.
