"""The vocabulary step: from the studies table to a vocabulary and every report as numbers."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from medreport.data.text import tokenise
from medreport.data.vocabulary import Vocabulary
from medreport.files import replacing


def build_vocabulary(table: pd.DataFrame, out: Path, *, min_count: int, max_length: int) -> Vocabulary:
    """Writes `vocabulary.json`, from the training split alone, and `tokens.parquet` into the folder `out`."""
    words: dict[str, str] = {}  # one string per word, however often it occurs
    tokenised = [
        [[words.setdefault(token, token) for token in tokenise(report)] for report in reports]
        for reports in tqdm(table["reports"], desc="Tokenising", unit="study", disable=None)
    ]
    training = (
        r for rs, split in zip(tokenised, table["split"], strict=True) if split == "train" for r in rs
    )
    vocabulary = Vocabulary.count(training, min_count, max_length)
    numbers = [[vocabulary.encode(report) for report in reports] for reports in tokenised]
    columns = {"id": list(table["id"]), "tokens": pa.array(numbers, pa.list_(pa.list_(pa.int32())))}
    with replacing(out) as folder:
        vocabulary.save(folder / "vocabulary.json")
        pq.write_table(pa.table(columns), folder / "tokens.parquet")
    return vocabulary
