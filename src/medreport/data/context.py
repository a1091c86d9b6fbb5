"""Gathers the context that a radiologist has beside the images: the indication and the prior study."""

import zlib
from collections.abc import Collection, Iterable
from typing import Literal

import pandas as pd

from medreport.data.vocabulary import END, PAD, SPECIALS, START, Tokenizer, split_words

ContextKind = Literal["indication", "prior"]
INDICATION = "indication"
PRIOR_REPORT = "prior_report"
PRIOR_IMAGE = "prior_image"
PRIOR_DIGEST = "prior_image_digest"
IMPOSSIBLE_PRIOR = "impossible_prior"  # It marks the wrong cells of a table's own `prior` column.
COLUMNS_OF_KIND = {
    "indication": (INDICATION,),
    "prior": (PRIOR_REPORT, PRIOR_IMAGE),
}  # These are each kind's columns.
OPTIONAL_COLUMNS = (INDICATION, PRIOR_REPORT, PRIOR_IMAGE)  # A data set may lack these columns altogether.
INDICATION_TOKENS = 64  # A model reads at most this many.
# A model with context has two more floors: its reports given other studies' images, and a copy of the prior
# report. Their names are columns of its predictions, and endings of its scores' names.
OTHER_IMAGES = "other_images"
PRIOR_COPY = "prior_copy"
CONTEXT_FLOORS = (OTHER_IMAGES, PRIOR_COPY)
# A pretrained language model's prompt has a line for each of these texts, in this order.
HEADINGS = {PRIOR_REPORT: "Prior report:", INDICATION: "Indication:"}


def context_columns(kinds: Collection[ContextKind]) -> list[str]:
    """Returns the columns that a model reads for these kinds of context."""
    return [column for kind, columns in COLUMNS_OF_KIND.items() if kind in kinds for column in columns]


def source_columns(columns: Iterable[str]) -> list[str]:
    """Returns the columns of a stored studies table from which these context columns are made."""
    return list(dict.fromkeys("prior" if name in COLUMNS_OF_KIND["prior"] else name for name in columns))


def with_priors(studies: pd.DataFrame) -> pd.DataFrame:
    """Returns the table with the first report and the first frontal image of each study's prior added.

    A prior counts only if it is among `studies`, in the same split, so no report reaches another split. A
    table's own `prior_report` is taken on trust.
    """
    rows = list(studies.itertuples())
    by_id = {row.id: row for row in rows}
    prior_rows = []
    for study in rows:
        prior = None if getattr(study, IMPOSSIBLE_PRIOR, "") else by_id.get(getattr(study, "prior", None))
        if prior is None or prior is study or prior.split != study.split:
            prior_rows.append(("", "", ""))
            continue
        views = list(prior.views)
        index = views.index("frontal") if "frontal" in views else 0
        prior_rows.append((prior.reports[0], prior.images[index], prior.image_digests[index]))
    priors = pd.DataFrame(prior_rows, studies.index, [PRIOR_REPORT, PRIOR_IMAGE, PRIOR_DIGEST])
    if PRIOR_REPORT in studies:
        stated = studies[PRIOR_REPORT].astype("string").fillna("")
        priors[PRIOR_REPORT] = stated.where(stated != "", priors[PRIOR_REPORT]).astype(str)
    return studies.assign(**priors)


class HashedWords(Tokenizer):
    """A tokenizer that hashes words to ids, since most words of indications occur in no report.

    It stores no word, so it cannot decode.
    """

    pad, start, end = PAD, START, END

    def __len__(self) -> int:
        return 2**13

    def token_ids(self, text: str) -> list[int]:
        """Returns the hashed id of each word, which is never that of a special token."""
        buckets = len(self) - len(SPECIALS)
        return [
            len(SPECIALS) + zlib.crc32(word.encode(errors="replace")) % buckets for word in split_words(text)
        ]
