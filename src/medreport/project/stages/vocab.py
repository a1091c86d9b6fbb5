"""Builds the vocabulary of the training split, and encodes every report with it."""

from typing import TypedDict

from medreport.data.studies import read_studies
from medreport.data.vocabulary import WrittenVocabulary
from medreport.data.vocabulary_builder import build_vocabulary
from medreport.project.layout import Layout


class VocabPlan(TypedDict):
    """The settings of the vocab stage."""

    min_count: int
    max_length: int | None
    words: str
    splitter: str  # the signature of jieba or of the user's function, so that a change to it reruns the stage


def run(layout: Layout) -> None:
    """Writes the vocabulary and the tokens to `text/`."""
    plan = layout.read_plan("vocab", VocabPlan)
    vocabulary = build_vocabulary(
        read_studies(layout.studies),
        layout.text,
        min_count=plan["min_count"],
        max_length=plan["max_length"],
        words=plan["words"],
    )
    words = ""
    if isinstance(vocabulary, WrittenVocabulary):
        words = f" (words: {vocabulary.splitting.splitlines()[0]})"  # Further lines hold a dictionary.
    print(
        f"Vocabulary: {len(vocabulary):,} tokens{words}, from the training split. "
        f"A report may have up to {vocabulary.max_length:,}."
    )
