"""How one experiment appears in the tables."""

from dataclasses import dataclass

# The words in `tables` that have a place in the papers' tables, and their headings on the page.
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
class Row:
    name: str  # the `experiment` of results.csv
    title: str
    tables: tuple[str, ...]  # a word that is not among `GROUPS` gets a table of its own
    ceiling: bool = False  # decoded from the report itself, so never ranked
    note: str = ""  # a footnote that goes wherever the row does
    parameters: int | None = None  # the trunk's included
    seconds: float | None = None  # per report, as the predict stage measured it
    # For a point of a grid: the grid's name, each varied setting with its value, and the score that ranks it.
    grid: str = ""
    varied: tuple[tuple[str, str], ...] = ()
    rank_by: str = ""
    own_tokens: bool = False  # then its nll is not ranked with that of the word vocabulary

    @property
    def values(self) -> str:
        return ", ".join(f"{key} {value}" for key, value in self.varied)
