"""The data types of a table, and the settings that say how results are shown.

All text in a table is plain, and each format escapes it for itself. No setting here retrains or rescores
anything.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from medreport.metrics.evaluation.claims import Verdict
from medreport.plugins import file_of
from medreport.settings import Natural, Range

# These words of an experiment's `tables` belong to the papers' tables. Each has this heading on the page.
GROUPS = {
    "floors": "Floors",
    "table4": "Token-Mixer, ablation",
    "table5": "Token-Mixer, variants",
    "table8": "Exposure-bias pair",
    "jima": "JIMA",
    "peers": "Peers",
    "ours": "Ours",
}


@dataclass(frozen=True)
class Tables:
    """The `tables` section of params.yaml."""

    split: Literal["val", "test"] | None = None  # With null it is test, or val if test was not scored.
    protocol: str | None = None  # With null it is strict, or another if strict was not scored.
    digits: Annotated[int, Range(1, 6)] = 3  # Markdown, LaTeX and the terminal show this many decimal places.
    # `dvc exp show` lists this experiment's scores, or the last one's if this one does not run.
    follow: str | None = "token_mixer"


@dataclass(frozen=True)
class Page:
    """The `page` section of params.yaml."""

    cases: Annotated[int, Range(0, 100)] = 6
    seed: Natural = 0  # It seeds the draw of the cases.
    # Each case leads with these experiments, and explains their reports. With null, `featured.py` chooses.
    featured: tuple[str, ...] | None = None


@dataclass(frozen=True)
class ExperimentInfo:
    """What the tables, the figures and the page know about an experiment, apart from its scores."""

    name: str  # This is the `experiment` of results.csv.
    title: str
    tables: tuple[str, ...]  # A word that is not among `GROUPS` gets a table of its own.
    ceiling: bool = False  # A ceiling is given the reference report, so it is never ranked.
    note: str = ""  # Every table that shows the experiment has this footnote.
    parameters: int | None = None  # The count includes the trunk.
    seconds: float | None = None  # The predict stage measured this time per report.
    # A point of a grid has the grid's name, each varied setting with its value, and the score that ranks it.
    grid: str = ""
    varied: tuple[tuple[str, str], ...] = ()
    rank_by: str = ""
    own_tokens: bool = False  # NLL over its own tokenizer is not ranked with NLL over the word vocabulary.
    is_floor: bool = False  # A floor is a trivial baseline, and joins every score table.
    # This is everything that decides its reports, by dotted keys such as "method" and "model.width".
    settings: Mapping[str, object] = field(default_factory=dict, compare=False)
    is_unlisted: bool = False  # It has results, but params.yaml does not list it, so it may be a ceiling.

    @property
    def display_name(self) -> str:
        """The title, or the name if there is no title."""
        return self.title or self.name

    @property
    def role(self) -> Literal["ceiling", "floor", "model"]:
        """Whether the experiment is a ceiling, a floor or an ordinary model."""
        if self.ceiling:
            return "ceiling"
        return "floor" if self.is_floor else "model"

    @property
    def has_own_method(self) -> bool:
        """Whether the experiment's method lies in a file of the user's."""
        return file_of(str(self.settings.get("method"))) is not None

    @property
    def is_ranked(self) -> bool:
        """Whether the experiment competes for the best score and is tested against the baseline."""
        return not self.ceiling and not self.is_unlisted

    @property
    def varied_text(self) -> str:
        """The varied settings of a grid's point as text, such as "lr 0.001, width 96"."""
        return ", ".join(f"{key} {value}" for key, value in self.varied)


@dataclass(frozen=True)
class Column:
    """A column of a table. Its kind sets the number format, and only a `ranked` column has a best cell."""

    key: str  # This is its name in CSV.
    title: str
    # A `text` column has no cells. It shows each row's fact of the same key.
    kind: Literal["ranked", "plain", "count", "percent", "words", "seconds", "p", "text"] = "ranked"
    higher_is_better: bool = True


@dataclass(frozen=True)
class Cell:
    """One number of a table, averaged over seeds, with whatever else is known about it."""

    value: float
    sd: float | None = None
    low: float | None = None
    high: float | None = None
    shuffled: float | None = None  # The same reports get this score when shuffled among the studies.
    p_vs_shuffled: float | None = None
    verdict: Verdict | None = None  # It says whether the value differs from the baseline's.
    best: bool = False
    remark: str = ""
    percent: bool = False  # The value is shown as a signed percentage, whatever its column's kind.


@dataclass(frozen=True)
class Row:
    """A row of a table."""

    label: str
    cells: dict[str, Cell]  # These are by column key. A column without a cell is left empty.
    facts: dict[str, str]  # These say where the numbers come from, and become further columns in CSV.
    seeds: int | None = None
    note: str = ""
    citation: str = ""  # LaTeX cites this BibTeX key after the label.


@dataclass(frozen=True)
class Section:
    """Some rows under a heading, which may be empty."""

    heading: str
    rows: list[Row]


@dataclass(frozen=True)
class Table:
    """A filled table, before it is rendered in any format."""

    name: str  # This is the stem of its file names.
    title: str
    caption: str
    columns: tuple[Column, ...]
    sections: list[Section]
    notes: list[str] = field(default_factory=list)
    # These say what the scores or the data lack. Unlike `notes`, they are written to CSV too.
    missing_notes: list[str] = field(default_factory=list)
    label_heading: str = "Method"  # It stands above the rows' labels.
    legend: list[str] = field(default_factory=list)  # These explain the marks and the columns at length.
    # In LaTeX, this stands for the caption and the legend, if there is one. It holds no signature.
    brief_caption: str = ""
    signatures: tuple[str, ...] = ()

    @property
    def rows(self) -> list[Row]:
        """The rows of all the sections."""
        return [row for section in self.sections for row in section.rows]
