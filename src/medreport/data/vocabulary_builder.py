"""Builds a vocabulary from a studies table, and encodes every report with it. This needs NLTK."""

from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from nltk.tokenize import RegexpTokenizer

from medreport.data.languages import are_english
from medreport.data.study_labels import require_reports
from medreport.data.vocabulary import WORD, Vocabulary, WrittenVocabulary, frequent_words, split_words
from medreport.data.words import get_splitter, written_tokens
from medreport.files import atomic_write
from medreport.progress import progress

# A fitted length limit leaves this share of the training reports uncut, and lies between these bounds.
UNCUT_SHARE = 0.99
MIN_FITTED_LENGTH = 60
MAX_FITTED_LENGTH = 1000

_TOKENIZER = RegexpTokenizer(WORD.pattern)  # Unlike most of NLTK's tokenizers, this one needs no download.


def build_vocabulary(
    table: pd.DataFrame, out: Path, *, min_count: int, max_length: int | None = None, words: str = "auto"
) -> Vocabulary:
    """Writes `vocabulary.json`, from the training split alone, and `tokens.parquet` into the folder `out`.

    Without `max_length`, the length limit is fitted to the training reports.
    `words` is the data set's setting of that name.
    """
    require_reports(table)
    if words == "auto":
        training_reports = list(chain(*table.loc[table["split"] == "train", "reports"]))
        words = "papers" if are_english(training_reports) else "written"
    splitter = get_splitter(words)
    split = tokenise if words == "papers" else partial(written_tokens, splitter=splitter)
    interned: dict[str, str] = {}  # Keeping one string for each word saves memory.
    tokenised = [
        [[interned.setdefault(token, token) for token in split(report)] for report in reports]
        for reports in progress(table["reports"], "Tokenising", "studies")
    ]
    training = [
        report
        for reports, is_training in zip(tokenised, table["split"] == "train", strict=True)
        if is_training
        for report in reports
    ]
    known = frequent_words(training, min_count)
    max_length = max_length or _fitted_length(training)
    vocabulary = (
        Vocabulary(known, max_length)
        if words == "papers"
        else WrittenVocabulary(known, max_length, splitter.setting if splitter else words, splitter)
    )
    token_ids = [[vocabulary.encode(report) for report in reports] for reports in tokenised]
    columns = {"id": list(table["id"]), "tokens": pa.array(token_ids, pa.list_(pa.list_(pa.int32())))}
    with atomic_write(out) as folder:
        vocabulary.save(folder / "vocabulary.json")
        pq.write_table(pa.table(columns), folder / "tokens.parquet")
    return vocabulary


def tokenise(report: str) -> list[str]:
    """Returns the same tokens as `split_words`, found by NLTK's tokenizer."""
    return split_words(report, _TOKENIZER.tokenize)


def _fitted_length(reports: list[list[str]]) -> int:
    """Returns a limit that nearly every report fits with its end token, and that no outlier decides."""
    lengths = [len(report) + 1 for report in reports] or [0]
    length = np.quantile(lengths, UNCUT_SHARE, method="inverted_cdf")
    return int(np.clip(length, MIN_FITTED_LENGTH, MAX_FITTED_LENGTH))
