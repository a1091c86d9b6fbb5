"""A review's key, which says whose report stood where, and the files that raters send back."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, TypeVar

from medreport.errors import MedreportError
from medreport.files import check_version, read_json, write_json
from medreport.reporting.escape import plain
from medreport.settings import Count, build

FORMAT = 1
KEY_FILE = "review.key.json"

T = TypeVar("T")
Criterion = Literal["correctness", "coverage"]
Choice = Literal["1", "2", "same"]


@dataclass(frozen=True)
class ReviewCase:
    study: str
    normal: bool | None
    a_is: Literal["1", "2"]  # the number under which run A's report is shown


@dataclass(frozen=True)
class ReviewKey:
    review: str
    a: str
    b: str
    seed: int
    synthetic: bool
    cases: tuple[ReviewCase, ...]  # in the order of the page


@dataclass(frozen=True)
class Rating:
    case: Count
    correctness: Choice | None = None
    coverage: Choice | None = None


@dataclass(frozen=True)
class Rater:
    review: str
    rater: str
    ratings: tuple[Rating, ...]


def write_key(key: ReviewKey, path: Path) -> None:
    write_json(path, {"format": FORMAT, **asdict(key)})


def read_key(path: Path) -> ReviewKey:
    """`path` is the key or its folder."""
    return _read(ReviewKey, path / KEY_FILE if path.is_dir() else path, "review key", "cases")


def read_raters(paths: Sequence[Path], key: ReviewKey) -> list[Rater]:
    """Refuses a file of another review, and a rater or a case that would count twice."""
    raters, files = [], dict[str, Path]()
    for path in paths:
        rater = _read(Rater, path, "rater's file", "ratings")
        if rater.review != key.review:
            raise MedreportError(
                f"{path} belongs to review {rater.review!r}, and the key to review {key.review!r}. "
                "Tally it with the key that was drawn with its page."
            )
        name = plain(rater.rater).casefold()
        if name in files:
            raise MedreportError(
                f"{files[name]} and {path} are both from {rater.rater!r}. Give only the later one or, if "
                "they are two people, change `rater` in one file."
            )
        numbers = [rating.case for rating in rater.ratings]
        if len(set(numbers)) < len(numbers) or max(numbers, default=0) > len(key.cases):
            raise MedreportError(
                f"{path} rates a case twice, or one beyond the review's {len(key.cases)}. "
                "Ask the rater to save it again."
            )
        if not any(rating.correctness or rating.coverage for rating in rater.ratings):
            raise MedreportError(f"{path} holds no rating. Leave it out, or ask the rater to save it again.")
        files[name] = path
        raters.append(rater)
    return raters


def _read(cls: type[T], path: Path, what: str, telling: str) -> T:
    stored = read_json(path)
    if not isinstance(stored, dict) or telling not in stored:
        raise MedreportError(f"{path} is not a {what}. Name {KEY_FILE} first, then the raters' files.")
    check_version(what, path, stored.pop("format", None), FORMAT)
    return build(cls, stored, str(path))
