"""What the search, the loss and the loader ask about a method's tokens."""

from collections.abc import Iterable, Sequence


class Tokenizer:
    """`pad` is no other token. `start` and `end` may be the same one, as in GPT-2."""

    pad: int
    start: int
    end: int
    specials: list[int]  # those three, and any other token that is not text
    max_length: int  # of a report, in tokens, with its end

    def __len__(self) -> int:
        raise NotImplementedError

    def numbers(self, text: str) -> list[int]:
        """Undoes `decode`."""
        raise NotImplementedError

    def decode(self, numbers: Iterable[int]) -> str:
        raise NotImplementedError

    def encode_text(self, text: str) -> list[int]:
        """Any text as a model is taught it."""
        return self.framed(self.numbers(text))

    def framed(self, numbers: Sequence[int]) -> list[int]:
        """A cut report gets no end token, so that models never learn to stop in mid-sentence."""
        return [self.start, *[*numbers, self.end][: self.max_length]]

    @property
    def never_written(self) -> list[int]:
        return [number for number in self.specials if number != self.end]
