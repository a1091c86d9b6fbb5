"""The options that several commands share, and the functions that read them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from medreport.errors import MedreportError

EXIT_INCOMPLETE = 3  # This exit status says that a batch was written, with a `problem` in some study.

Model = Annotated[
    str, Argument(help="A model folder, the hub's OWNER/NAME, or an address such as models:/NAME@champion.")
]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:1 or mps.")]
Strategy = Annotated[
    str | None, Option(metavar="NAME", help="beam, sample or consensus. Default: the model's own.")
]
Trust = Annotated[
    bool, Option("--trust-remote-code", help="Let a model that this project did not train run its own code.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Protocol = Annotated[
    str,
    Option(
        metavar="NAME",
        help="strict: lower-cased words, no punctuation. r2gen: as R2Gen's code. raw: the text as given.",
    ),
]
Metrics = Annotated[
    str,
    Option(
        metavar="NAMES",
        help="Default: bleu,meteor,rouge_l,cider,clinical,token_f1. Also finding_f1, false_findings, "
        "finding_credit, bertscore, radgraph, rexrank, radeval:NAME and FILE.py:Name. With a model's own "
        "outputs, also nll, image_gain, image_match, finding_auc and pointing_accuracy.",
    ),
]
Labeller = Annotated[
    str | None,
    Option(metavar="NAME", help="rules (default), chexbert[:PATH], bladder, FILE.py:Name or none."),
]
Uncertain = Annotated[str, Option(metavar="AS", help="Count uncertain findings as negative or positive.")]
Resamples = Annotated[int, Option(help="Draws behind each interval and test.")]
Seed = Annotated[int, Option(help="Seeds the resamples and shuffles.")]
MaxLength = Annotated[int, Option(help="R2Gen's sequence length: 60 for IU X-Ray, 100 for MIMIC-CXR.")]
MinCount = Annotated[int, Option(help="R2Gen's word threshold: 3 for IU X-Ray, 10 for MIMIC-CXR.")]
Words = Annotated[
    str, Option(metavar="NAME", help="Split text into words with jieba, jieba:TERMS.txt or FILE.py:name.")
]
Classes = Annotated[
    list[str] | None,
    Option(metavar="LABEL=CLASS", help="The class of one of the data's labels, or `none`. Repeatable."),
]
By = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="Also score each of its values, and test between them.")
]
ResultsFile = Annotated[Path | None, Option(help="Write every score, per class too, to this CSV file.")]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="Of text files, as in cp1252. Default: detected.")
]


def locate_model(model: str | Path, trusted: bool = False) -> Path:
    """Returns the folder that a MODEL argument names, and downloads it if it is not local."""
    from medreport.loading import locate

    return locate(model, trust_remote_code=trusted)


def parse_classes(pairs: Sequence[str] | None) -> dict[str, str]:
    """Returns the class that --classes gives each label. One option may hold several, with commas."""
    split_pairs = [pair.strip() for text in pairs or () for pair in text.split(",")]
    return parse_named_values(
        split_pairs, "Write --classes as LABEL=CLASS, as in --classes PTX=Pneumothorax."
    )


def parse_named_values(pairs: Sequence[str] | None, usage: str) -> dict[str, str]:
    """Returns the values of a repeated NAME=VALUE option. `usage` is the error for a pair without `=`."""
    if any("=" not in pair for pair in pairs or ()):
        raise MedreportError(usage)
    return dict(pair.split("=", 1) for pair in pairs or ())
