"""Cuts METEOR's five million paraphrases down to those that could match some texts.

The scores stay the same, and Java starts several times sooner in a fraction of the memory.
"""

import gzip
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_BLOCK_BYTES = 1 << 22
_PLAIN = "[a-z0-9]+"


def write_usable(table: Path, texts: Iterable[str], out: Path) -> None:
    """Copy `table`, less the entries that need a plain word which none of `texts` holds."""
    text = " ".join(texts).lower()
    # METEOR splits at punctuation, but reads "u.s." as "us".
    runs = set(re.findall(rf"{_PLAIN}(?:\.{_PLAIN})*", text))
    words = {word for run in runs for word in (*run.split("."), run.replace(".", ""))}
    known = pa.array(sorted(words), pa.binary())
    with gzip.open(out, "wb", compresslevel=1) as stream:
        for lines in _entries(table):
            starts = np.arange(0, len(lines), 3)
            for offset in (1, 2):
                starts = starts[_could_occur(lines.take(starts + offset), known)]
            kept = lines.take((starts[:, None] + np.arange(3)).ravel())
            stream.write(b"".join(line + b"\n" for line in kept.to_pylist()))


def _entries(table: Path) -> Iterator[pa.Array]:
    """Blocks of whole entries. An entry is three lines: a probability and two phrases."""
    rest = b""
    with pa.input_stream(table, compression="gzip") as stream:
        while block := stream.read(_BLOCK_BYTES):
            lines = pc.split_pattern(pa.array([rest + block]), "\n").flatten()
            whole = (len(lines) - 1) // 3 * 3
            rest = b"\n".join(lines[whole:].to_pylist())
            yield lines[:whole]


def _could_occur(phrases: pa.Array, known: pa.Array) -> np.ndarray:
    split = pc.split_pattern(phrases, " ")
    words = split.flatten().dictionary_encode()
    plain = pc.match_substring_regex(words.dictionary, f"^{_PLAIN}$")
    absent = pc.and_not(plain, pc.is_in(words.dictionary, known)).take(words.indices)
    possible = np.ones(len(phrases), dtype=bool)
    possible[pc.list_parent_indices(split).filter(absent).to_numpy()] = False
    return possible
