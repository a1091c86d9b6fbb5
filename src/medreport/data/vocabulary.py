"""The words that a model knows, and the way from their numbers back to sentences."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from medreport.errors import MedreportError
from medreport.files import check_version, read_json, write_json

FORMAT = 1
SPECIALS = ("<pad>", "<start>", "<end>", "<unk>")
PAD, START, END, UNK = range(4)
STOP = "."
IDEOGRAPHS = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff"  # written without spaces: one token each
_NEEDLESS_SPACE = re.compile(rf" (?=\.)|(?<=[{IDEOGRAPHS}]) (?=[{IDEOGRAPHS}])")


class Vocabulary:
    """`words` by falling frequency, after the four special tokens. Reports are cut at `max_length` tokens."""

    def __init__(self, words: Sequence[str], max_length: int) -> None:
        self.tokens = [*SPECIALS, *words]
        self.max_length = max_length
        self._numbers = {token: number for number, token in enumerate(self.tokens)}

    @classmethod
    def count(cls, reports: Iterable[Sequence[str]], min_count: int, max_length: int) -> "Vocabulary":
        counts = Counter(token for report in reports for token in report)
        words = sorted((w for w in counts if counts[w] >= min_count), key=lambda w: (-counts[w], w))
        if not set(words) - {STOP}:
            raise MedreportError(
                f"No word occurs {min_count} times in the training reports. Lower the data set's min_count."
            )
        return cls(words, max_length)

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, tokens: Sequence[str]) -> list[int]:
        """A cut report gets no end token, so that models never learn to stop in mid-sentence."""
        numbers = [self._numbers.get(token, UNK) for token in tokens]
        return [START, *[*numbers, END][: self.max_length]]

    def decode(self, numbers: Iterable[int]) -> str:
        return _NEEDLESS_SPACE.sub("", " ".join(self.tokens[n] for n in numbers if n >= UNK))

    def save(self, path: Path) -> None:
        words = self.tokens[len(SPECIALS) :]
        write_json(path, {"format": FORMAT, "max_length": self.max_length, "words": words})

    @classmethod
    def load(cls, path: Path) -> "Vocabulary":
        stored = read_json(path)
        check_version("vocabulary", path, stored.get("format"), FORMAT)
        return cls(stored["words"], stored["max_length"])
