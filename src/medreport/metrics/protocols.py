"""A scoring protocol says how references and predictions become words separated by single spaces."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from medreport.data.languages import is_in_another_script
from medreport.data.words import UNKNOWN, Splitter

# Under `strict`, `<unk>` takes up a word and matches nothing, so each side spells it its own way.
# The spellings are plain letters and digits because METEOR would split `<unk>` into three tokens.
_UNKNOWN_PREDICTED = "0unk0"
_UNKNOWN_IN_REFERENCE = "1unk1"
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
_STOP_OUTSIDE_NUMBER = re.compile(r"[.,](?:(?!\d)|(?<!\d.))")

_R2GEN_DELETED = str.maketrans("", "", "\"'/\\.,?;*!%^&_+():<=>@[]{}")
_R2GEN_NUMBERING = [f"{before} {k}. " for before in (".", "") for k in range(2, 6)]
_MAX_WORD_CHARACTERS = 6  # In a script without spaces, more are a phrase that was never split.
_MAX_EMPTIED_SHARE = 0.1  # `r2gen` may empty this share of the references.
_MAX_UNKNOWN_SHARE = 0.5  # It may turn this share of their words into `<unk>`.
_UNKNOWN_PLACEHOLDER = "\ue000"  # R2Gen's cleaning leaves this private-use character alone.


class _WordCharacterTable(dict[int, str]):
    """A table for `str.translate` that keeps the characters of words, and turns others into spaces.

    In the `unspaced_scripts`, each character becomes a word. A regular expression for word characters would
    cut Hindi or Arabic words at their vowel marks.
    """

    def __init__(self, unspaced_scripts: tuple[str, ...]) -> None:
        self._unspaced_scripts = unspaced_scripts

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)
        if category == "Cf" and character != "\u200b":  # Soft hyphens and joiners lie inside words.
            replacement = ""
        elif category[0] not in "LMN" and character not in ".,":  # It is no letter, mark or number.
            replacement = " "
        elif unicodedata.name(character, "").startswith(self._unspaced_scripts):
            replacement = f" {character} "
        else:
            replacement = character
        self[code] = replacement
        return replacement


_WORD_CHARACTERS = _WordCharacterTable(_UNSPACED_SCRIPTS)
_WORD_CHARACTERS_OF_SPLIT_TEXT = _WordCharacterTable(())


def strict_words(text: str, unknown: str = _UNKNOWN_PREDICTED, *, is_split: bool = False) -> list[str]:
    """Returns the lower-cased words of any script, without punctuation. A number such as 1.5 is one word.

    In a script without spaces each character is a word, unless the text `is_split` into words already.
    """
    text = unicodedata.normalize("NFKC", text).lower().replace(UNKNOWN, f" {unknown} ")
    table = _WORD_CHARACTERS_OF_SPLIT_TEXT if is_split else _WORD_CHARACTERS
    return _STOP_OUTSIDE_NUMBER.sub(" ", text.translate(table)).split()


def r2gen_words(text: str) -> list[str]:
    """Returns the words that R2Gen's cleaning leaves, oddities included.

    `<unk>` survives it, and an empty text stays empty.
    """
    text = " ".join(text.replace(UNKNOWN, _UNKNOWN_PLACEHOLDER).split())
    if not text:
        return []
    text = re.sub(r"\.{2,}", ".", text).replace("1. ", "")
    for numbering in _R2GEN_NUMBERING:
        text = text.replace(numbering, ". ")
    sentences = (sentence.translate(_R2GEN_DELETED) for sentence in text.strip().lower().split(". "))
    return f"{' . '.join(sentences)} .".replace(_UNKNOWN_PLACEHOLDER, UNKNOWN).split()


def r2gen_vocabulary(training_reports: Iterable[str], min_count: int) -> frozenset[str]:
    """Returns the words that occur at least `min_count` times after R2Gen's cleaning."""
    counts = Counter(word for report in training_reports for word in r2gen_words(report))
    return frozenset(word for word, count in counts.items() if count >= min_count)


class RawProtocol:
    """The `raw` protocol, which only splits the text at white space. The others derive from it."""

    name = "raw"

    def prediction(self, text: str) -> str:
        """Returns a prediction as it is scored."""
        return " ".join(text.split())

    def reference(self, text: str) -> str:
        """Returns a reference as it is scored."""
        return self.prediction(text)

    def signature(self) -> dict[str, object]:
        """Returns the protocol's part of a score's signature."""
        return {"protocol": self.name}

    def why_unfit(self, references: Sequence[str]) -> str:
        """Returns the reason why the protocol would destroy these texts, as a clause, or ""."""
        return ""


@dataclass(frozen=True)
class StrictProtocol(RawProtocol):
    """The `strict` protocol, which scores lower-cased words without punctuation against whole references."""

    is_split: bool = False  # The texts have been split into words.
    name = "strict"

    def prediction(self, text: str) -> str:
        """Returns a prediction's words."""
        return " ".join(strict_words(text, is_split=self.is_split))

    def reference(self, text: str) -> str:
        """Returns a reference's words, among which `<unk>` matches no prediction's."""
        return " ".join(strict_words(text, _UNKNOWN_IN_REFERENCE, is_split=self.is_split))


@dataclass(frozen=True)
class R2GenProtocol(RawProtocol):
    """The `r2gen` protocol of the papers' code: cleaned text, a closed vocabulary and cut references."""

    max_length: int
    vocabulary: frozenset[str] | None
    name = "r2gen"

    def prediction(self, text: str) -> str:
        """Returns a prediction's cleaned words."""
        return " ".join(self._vocabulary_words(text))

    def reference(self, text: str) -> str:
        """Returns a reference's cleaned words, cut to the length that a model can generate."""
        return " ".join(self._vocabulary_words(text)[: self.max_length - 1])  # The start token takes one.

    def signature(self) -> dict[str, object]:
        """Returns the protocol's name, its maximum length and the size of its vocabulary."""
        size = "none" if self.vocabulary is None else len(self.vocabulary)
        return {"protocol": self.name, "max_length": self.max_length, "vocabulary": size}

    def why_unfit(self, references: Sequence[str]) -> str:
        """Returns a reason if most of the references' text would be lost, and otherwise "".

        R2Gen's code splits at spaces and knows only its vocabulary, and `<unk>` matches `<unk>`.
        """
        foreign = filter(is_in_another_script, references)
        if sum(map(self._loses_most_characters, foreign)) > _MAX_EMPTIED_SHARE * len(references):
            return (
                "it splits words only at spaces and keeps only those of its vocabulary, which empties text "
                "in this script, so unrelated reports would match"
            )
        words = Counter(word for text in references for word in self._vocabulary_words(text) if word != ".")
        if words[UNKNOWN] > _MAX_UNKNOWN_SHARE * words.total():
            return "its vocabulary lacks most words of the references, so unrelated reports would match"
        return ""

    def _loses_most_characters(self, text: str) -> bool:
        """Returns whether over half of a text ends up in `<unk>`, or in phrases that were never split."""
        lengths = [len(strict_words(word)) for word in self._vocabulary_words(text) if word != UNKNOWN]
        return 2 * sum(length for length in lengths if length <= _MAX_WORD_CHARACTERS) < len(
            strict_words(text)
        )

    def _vocabulary_words(self, text: str) -> list[str]:
        """Returns a text's cleaned words, with `<unk>` for each that the vocabulary lacks."""
        words = r2gen_words(text)
        if self.vocabulary is None:
            return words
        return [word if word in self.vocabulary else UNKNOWN for word in words]


class _SplitProtocol(RawProtocol):
    """A protocol that is applied after a splitter has put spaces between a text's words."""

    def __init__(self, protocol: RawProtocol, splitter: Splitter) -> None:
        self.name = protocol.name
        self._protocol = protocol
        self._splitter = splitter

    def prediction(self, text: str) -> str:
        """Returns a prediction's words."""
        return self._protocol.prediction(" ".join(self._splitter(text)))

    def reference(self, text: str) -> str:
        """Returns a reference's words."""
        return self._protocol.reference(" ".join(self._splitter(text)))

    def signature(self) -> dict[str, object]:
        """Returns the protocol's signature, and the splitter's."""
        return self._protocol.signature() | {"words": self._splitter.signature}

    def why_unfit(self, references: Sequence[str]) -> str:
        """Returns the reason why the protocol would destroy these texts even once they are split, or ""."""
        return self._protocol.why_unfit([" ".join(self._splitter(text)) for text in references])


def with_splitter(protocol: RawProtocol, splitter: Splitter | None) -> RawProtocol:
    """Returns the protocol, with the splitter's words in place of its own if there is one."""
    if splitter is None:
        return protocol
    return _SplitProtocol(StrictProtocol(is_split=True) if protocol.name == "strict" else protocol, splitter)
