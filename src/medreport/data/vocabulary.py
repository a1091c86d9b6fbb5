"""Turns reports into tokens and back: the interface of a tokenizer, and the default vocabulary of words.

This module needs no NLTK, so that models can be trained and used without it.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Annotated

from medreport.data.sentences import sentence_case
from medreport.data.words import (
    UNKNOWN,
    Splitter,
    fewest_tokens,
    get_splitter,
    join_tokens,
    with_leading_space,
    written_tokens,
)
from medreport.errors import MedreportError
from medreport.files import check_version, read_json, write_json
from medreport.settings import Range, build

FORMAT = 2  # It has `splitting`. A vocabulary of the papers' tokens needs none, and is stored as format 1.
SPECIALS = ("<pad>", "<start>", "<end>", UNKNOWN)
PAD, START, END, UNK = range(4)
STOP = "."
# This counts tokens. Ingest accepts no report with more characters than the upper limit.
ReportLength = Annotated[int, Range(1, 20_000)]

# These are written without spaces, so each is a token.
IDEOGRAPHS = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff"
_LETTERS = rf"[^\s.\-/'{IDEOGRAPHS}]+"
# "air-space", "and/or" and "1.5" stay whole.
WORD = re.compile(rf"[{IDEOGRAPHS}]|{_LETTERS}(?:(?:[-/']|(?<=\d)\.(?=\d)){_LETTERS})*|\.")
_NEEDLESS_SPACE = re.compile(rf" (?=\.)|(?<=[{IDEOGRAPHS}]) (?=[{IDEOGRAPHS}])")
_DECODED_TOKEN = re.compile(rf"[.{IDEOGRAPHS}]|[^\s.{IDEOGRAPHS}]+(?:\.[^\s.]+)*")


class Tokenizer:
    """The interface through which the loader, the loss and the search use a method's tokens.

    `pad` must differ from every other token. `start` and `end` may be the same one, as in GPT-2.
    """

    pad: int
    start: int
    end: int
    specials: list[int]  # These are those three, and any other token that is not text.
    max_length: int  # A report may have this many tokens, counting its end token.

    def __len__(self) -> int:
        raise NotImplementedError

    def token_ids(self, text: str) -> list[int]:
        """Returns the token ids of a text that `decode` could have returned, without a start or an end."""
        raise NotImplementedError

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text that these token ids spell."""
        raise NotImplementedError

    def encode_text(self, text: str) -> list[int]:
        """Returns the token ids of any text as a model is trained on it, with its start and end."""
        return self.add_start_and_end(self.token_ids(text))

    def for_reading(self, text: str) -> str:
        """Returns decoded text as people read it, and as it is stored and scored."""
        return sentence_case(text)

    def add_start_and_end(self, ids: Sequence[int]) -> list[int]:
        """Returns the ids between a start and an end token, truncated to `max_length`.

        A truncated report gets no end token, so that models never learn to stop in mid-sentence.
        """
        with_end = [*ids, self.end]
        return [self.start, *with_end[: self.max_length]]

    @property
    def banned_ids(self) -> list[int]:
        """The ids that decoding must never generate, which are all the special tokens except the end."""
        return [token for token in self.specials if token != self.end]


class Vocabulary(Tokenizer):
    """A tokenizer of the papers' tokens, which are lower-case words and full stops.

    Its tokens are the four special ones, then `words` by falling frequency.
    """

    splitter: Splitter | None = None  # If there is one, the scores of word overlap use it too.

    def __init__(self, words: Sequence[str], max_length: int) -> None:
        self.tokens = [*SPECIALS, *words]
        self.pad, self.start, self.end = PAD, START, END
        self.specials = [PAD, START, END, UNK]
        self.max_length = max_length
        self._id_of = {token: index for index, token in enumerate(self.tokens)}

    def __len__(self) -> int:
        return len(self.tokens)

    def with_words(self, words: Sequence[str]) -> "Vocabulary":
        """Returns a vocabulary of other words, which splits text and limits its length as this one does."""
        return Vocabulary(words, self.max_length)

    def split(self, text: str) -> list[str]:
        """Returns the tokens of any text, whether or not the vocabulary has them."""
        return split_words(text)

    def respell(self, token: str, source: "Vocabulary") -> str:
        """Returns another vocabulary's token as this one would spell it."""
        return token.strip() or token

    def encode(self, tokens: Sequence[str]) -> list[int]:
        """Returns the token ids of a report that is already split into words, with its start and end."""
        return self.add_start_and_end([self._id_of.get(token, UNK) for token in tokens])

    def encode_text(self, text: str) -> list[int]:
        """Splits any text into words, and returns their ids with a start and an end."""
        return self.encode(self.split(text))

    def token_ids(self, text: str) -> list[int]:
        """Returns the token ids of decoded text, in which `<unk>` may stand, without a start or an end."""
        return [self._id_of.get(token, UNK) for token in _DECODED_TOKEN.findall(text)]

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text that these ids spell. Padding, starts and ends are dropped, and `<unk>` stays."""
        return _NEEDLESS_SPACE.sub("", " ".join(self.tokens[index] for index in ids if index >= UNK))

    def save(self, path: Path) -> None:
        """Writes the vocabulary to a JSON file."""
        write_json(path, {"format": 1, "max_length": self.max_length, "words": self.tokens[len(SPECIALS) :]})

    @staticmethod
    def load(path: Path, *, with_splitter: bool = False) -> "Vocabulary":
        """Reads a vocabulary that `save` wrote.

        A splitter may be a user's code, so only the project's own vocabulary is read `with_splitter`.
        """
        values = read_json(path)
        if isinstance(values, dict):
            check_version("vocabulary", path, values.get("format"), FORMAT)
        stored = build(_VocabularyFile, values, str(path))
        if stored.splitting == "papers":
            return Vocabulary(stored.words, stored.max_length)
        splitter = get_splitter(stored.splitting) if with_splitter else None
        return WrittenVocabulary(stored.words, stored.max_length, stored.splitting, splitter)


class WrittenVocabulary(Vocabulary):
    """A tokenizer that keeps a report's case, punctuation and spaces. `splitting` is its `words` setting."""

    def __init__(
        self, words: Sequence[str], max_length: int, splitting: str, splitter: Splitter | None = None
    ) -> None:
        super().__init__(words, max_length)
        self.splitting = splitting
        self.splitter = splitter
        self._id_of[f" {UNKNOWN}"] = UNK

    def with_words(self, words: Sequence[str]) -> Vocabulary:
        """Returns a vocabulary of other words, which splits text and limits its length as this one does."""
        return WrittenVocabulary(words, self.max_length, self.splitting, self.splitter)

    def split(self, text: str) -> list[str]:
        """Returns a text's tokens. Without its splitter, it takes the fewest tokens that it knows."""
        if self.splitter or self.splitting == "written":
            return written_tokens(text, self.splitter)
        return [self.tokens[index] for index in fewest_tokens(text, self._id_of, UNK)]

    def respell(self, token: str, source: Vocabulary) -> str:
        """Returns another vocabulary's token as this one would spell it."""
        is_ready = isinstance(source, WrittenVocabulary) or token in (*SPECIALS, STOP)
        return token if is_ready else with_leading_space(token)

    def token_ids(self, text: str) -> list[int]:
        """Returns the token ids of decoded text, which a splitter might cut into words that are unknown."""
        return fewest_tokens(text, self._id_of, UNK)

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text that these ids spell. Padding, starts and ends are dropped, and `<unk>` stays."""
        return join_tokens(
            f" {UNKNOWN}" if index == UNK else self.tokens[index] for index in ids if index >= UNK
        )

    def for_reading(self, text: str) -> str:
        """Returns the text as it is, since it has its own capitals."""
        return text

    def save(self, path: Path) -> None:
        """Writes the vocabulary to a JSON file."""
        words = self.tokens[len(SPECIALS) :]
        write_json(path, asdict(_VocabularyFile(FORMAT, self.max_length, words, self.splitting)))


ANY_VOCABULARY = Vocabulary([], 0)  # This serves code that needs only the special tokens, which all share.


@dataclass(frozen=True)
class _VocabularyFile:
    """The content of vocabulary.json."""

    format: int
    max_length: ReportLength
    words: list[str]
    splitting: str = "papers"


def frequent_words(reports: Iterable[Sequence[str]], min_count: int) -> list[str]:
    """Returns the tokens that occur at least `min_count` times in tokenised reports, the commonest first."""
    counts = Counter(token for report in reports for token in report)
    frequent = [word for word, count in counts.items() if count >= min_count]
    if not any(map(str.isalnum, "".join(frequent))):
        raise MedreportError(
            f"No word occurs {min_count} times in the training reports. Lower the data set's min_count."
        )
    return sorted(frequent, key=lambda word: (-counts[word], word))


def split_words(report: str, find_words: Callable[[str], list[str]] = WORD.findall) -> list[str]:
    """Returns a report's lower-case words, with one full stop after every sentence.

    Other punctuation is dropped, and so are the numbers of a list's items.
    """
    text = "".join(map(_normalise_character, unicodedata.normalize("NFKC", report).lower()))
    tokens: list[str] = []
    for is_stop, group in groupby(find_words(text), key=STOP.__eq__):
        words = list(group)
        is_list_number = len(words) == 1 and len(words[0]) <= 2 and words[0].isdigit()
        if not is_stop and not is_list_number:
            tokens += [*words, STOP]
    return tokens


@cache
def _normalise_character(character: str) -> str:
    """Maps any sentence end to a full stop, and punctuation that cannot be inside a word to a space."""
    if character in ".!?。।؟":
        return STOP
    if character in "-/'":
        return character
    if character == "’":
        return "'"
    return " " if unicodedata.category(character)[0] in "PSC" else character
