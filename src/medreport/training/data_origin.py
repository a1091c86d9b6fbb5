"""Records what data a model was trained on. The record lies in its folder, so every copy carries it."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import Self

import pandas as pd
from pandas.api.types import is_list_like

from medreport.data.demo import all_sentences
from medreport.data.patients import canonical_patient
from medreport.data.public_data import is_restricted_dataset, recognise
from medreport.data.public_data.iu_xray import fingerprint, study_number
from medreport.data.studies import EXTRA_SPLIT, GIVEN_PATIENT, PIXEL_DIGESTS
from medreport.data.vocabulary import SPECIALS, Vocabulary, split_words
from medreport.errors import MedreportError
from medreport.files import atomic_write, check_version, read_json, write_json
from medreport.model_sources import is_pointer, source_folders
from medreport.settings import Values, build
from medreport.training.config import RunConfig

ORIGIN_FILE = "origin.json"
IMAGES_FILE = "training_images.bin"
# Format 1 stored no version, listed no images, and judged a data set to be public by its name or its ids.
# Format 2 had no `imported`, and format 3 no `outside_studies`.
FORMAT = 4
_FINGERPRINT_BYTES = 8


@dataclass(frozen=True)
class Origin:
    """The data that a model was trained on, and whether that data is restricted.

    `restricted`, `unverified`, `imported` and `images` also cover any model that it was fine-tuned from.
    """

    dataset: str
    synthetic: bool
    restricted: bool
    training_studies: int
    validation_studies: int
    seed: int
    started_from: str = ""  # the data set of the model that was fine-tuned
    recognised: str = ""  # the public data set that its studies belong to
    unverified: bool = False  # A record of format 1 called the data public without looking at it.
    lists_all_images: bool = False  # whether `images` is complete
    # Other code trained it on unknown images, so `images` lists those studies by id and report.
    imported: bool = False
    outside_studies: int = 0  # It also learnt from the labels of this many studies of another source.
    images: bytes = field(default=b"", repr=False)  # the training images' fingerprints, sorted and joined

    @property
    def public(self) -> bool:
        """Whether all the training data is known to be public."""
        return not (self.restricted or self.unverified)

    @classmethod
    def from_studies(
        cls, dataset: Values, studies: pd.DataFrame, config: RunConfig, seed: int, start: Path | None = None
    ) -> Self:
        """Returns the origin of a model that is trained on `studies`, from the model in `start` if given.

        `dataset` holds the data set's name under `dataset`, and the user's `restricted` setting for it under
        `marked_restricted`.
        """
        splits = ["train", EXTRA_SPLIT] if config.train.extra_data else ["train"]
        training = studies[studies["split"].isin(splits)]
        recognised = recognise(studies)
        images = {_fingerprint(digest) for digests in image_identities(training) for digest in digests}
        origin = cls(
            dataset=dataset["dataset"],
            synthetic=recognised == "demo",
            restricted=is_restricted_dataset(recognised, dataset.get("marked_restricted")),
            training_studies=len(training),
            validation_studies=int((studies["split"] == "val").sum()),
            seed=seed,
            recognised=recognised or "",
            lists_all_images=True,
            images=b"".join(sorted(images)),
        )
        return origin.fine_tuned_from(cls.load(start)) if start else origin

    @classmethod
    def of_imported(cls, studies: pd.DataFrame) -> Self:
        """Returns the origin of a model that other code trained, given `id`, `split` and `reports`."""
        training = studies[studies["split"] == "train"]
        recognised = recognise(studies)
        identities = chain.from_iterable(_report_identities(training))
        return cls(
            dataset=recognised or "unknown data",
            synthetic=recognised == "demo",
            restricted=recognised is None,
            training_studies=training["id"].nunique(),
            validation_studies=studies.loc[studies["split"] == "val", "id"].nunique(),
            seed=0,
            recognised=recognised or "",
            imported=True,
            images=b"".join(sorted(set(map(_fingerprint, identities)))),
        )

    def with_outside_data(self, studies: pd.DataFrame) -> Self:
        """Returns this origin for a model that also learnt from outside studies. They count as restricted."""
        images = {_fingerprint(digest) for digests in image_identities(studies) for digest in digests}
        return replace(
            self,
            outside_studies=len(studies),
            restricted=True,
            images=b"".join(sorted(self._fingerprints() | images)),
        )

    def fine_tuned_from(self, parent: "Origin | None") -> Self:
        """Returns this origin joined with that of the starting model, which is None if it is unknown."""
        if parent is None:
            return replace(self, started_from="unknown data", restricted=True, lists_all_images=False)
        started_from = parent.dataset
        if parent.dataset == self.dataset and parent.started_from:
            started_from = parent.started_from
        return replace(
            self.with_images_of(parent),
            started_from=started_from,
            restricted=self.restricted or parent.restricted,
            unverified=parent.unverified,
            outside_studies=max(self.outside_studies, parent.outside_studies),
            lists_all_images=parent.lists_all_images,
        )

    @classmethod
    def of_pool(cls, origins: Sequence[Self | None]) -> Self | None:
        """Returns one origin for models of one data set. It is unknown if that of any of them is."""
        known = [origin for origin in origins if origin]
        if len(known) < len(origins):
            return None
        return replace(
            reduce(cls.with_images_of, known),
            training_studies=max(origin.training_studies for origin in known),
            outside_studies=max(origin.outside_studies for origin in known),
            started_from=max(origin.started_from for origin in known),
            restricted=any(origin.restricted for origin in known),
            unverified=any(origin.unverified for origin in known),
            lists_all_images=all(origin.lists_all_images for origin in known),
        )

    def with_images_of(self, other: "Origin") -> Self:
        """Returns a copy that also lists the training images of `other`."""
        images = b"".join(sorted(self._fingerprints() | other._fingerprints()))
        return replace(self, images=images, imported=self.imported or other.imported)

    def trained_on(self, studies: pd.DataFrame) -> pd.Series:
        """Returns, for each study, whether it or one of its images is among those of training."""
        known = self._fingerprints()
        identities = image_identities(studies)
        if self.imported:
            identities += _report_identities(studies)
        return identities.map(lambda digests: not known.isdisjoint(map(_fingerprint, digests)))

    def save(self, folder: Path) -> None:
        """Writes the origin's two files into a model folder."""
        values = asdict(self)
        with atomic_write(folder / IMAGES_FILE) as scratch:
            scratch.write_bytes(values.pop("images"))
        write_json(folder / ORIGIN_FILE, {"format": FORMAT, **values})

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """Returns the origin in a model folder, or None if the model was saved without one."""
        if is_pointer(folder):
            return cls.of_pool([cls.load(source) for source in source_folders(folder)])
        path = folder / ORIGIN_FILE
        if not path.exists():
            return None
        values = read_json(path)
        if not isinstance(values, dict):
            raise MedreportError(f"{path} is not a model's origin: it holds no JSON object.")
        version = values.pop("format", 1)
        check_version("model's origin", path, version, FORMAT)
        origin = build(cls, values, str(path))
        if version == 1:
            return replace(origin, unverified=_public_by_name_alone(origin, folder))
        if not (folder / IMAGES_FILE).is_file():
            return replace(origin, lists_all_images=False)
        return replace(origin, images=(folder / IMAGES_FILE).read_bytes())

    def _fingerprints(self) -> set[bytes]:
        """Returns the fingerprints that are joined in `images`."""
        starts = range(0, len(self.images), _FINGERPRINT_BYTES)
        return {self.images[start : start + _FINGERPRINT_BYTES] for start in starts}


def image_identities(studies: pd.DataFrame) -> pd.Series:
    """Returns the digests by which each study's images are known: of their files, and of their pixels.

    Anonymising a file changes only the first kind. Older tables lack the second.
    """
    pixel_column = studies.get(PIXEL_DIGESTS, [None] * len(studies))
    digests = [
        [*file_digests, *pixel_digests] if is_list_like(pixel_digests) else list(file_digests)
        for file_digests, pixel_digests in zip(studies["image_digests"], pixel_column, strict=True)
    ]
    return pd.Series(digests, index=studies.index, dtype=object)


def patient_keys(studies: pd.DataFrame) -> pd.Series:
    """Returns the set of ids by which each study's patient may be known in another table.

    It is empty where the table names no patients: the studies "1" of two clinics are of different people.
    """
    if not studies.attrs.get("patients_known", not studies["patient"].equals(studies["id"])):
        return studies["patient"].map(lambda _: set())
    original_ids = studies.get(GIVEN_PATIENT, studies["patient"]).fillna("")
    keys = [
        {canonical_patient(spelling) for spelling in spellings if spelling}
        for spellings in zip(studies["patient"], original_ids, strict=True)
    ]
    return pd.Series(keys, index=studies.index)


def _report_identities(studies: pd.DataFrame) -> pd.Series:
    """Returns what each study is known by without its images: its id, joined to each report's hash."""
    identities = [
        [f"{study_number(study) or study} {fingerprint(report)}" for report in reports]
        for study, reports in zip(studies["id"], studies["reports"], strict=True)
    ]
    return pd.Series(identities, index=studies.index, dtype=object)


def _fingerprint(image_digest: str) -> bytes:
    """Returns a short hash that only someone who holds the image can compute. It reveals no name or id."""
    return hashlib.sha256(f"training image {image_digest}".encode()).digest()[:_FINGERPRINT_BYTES]


def _public_by_name_alone(origin: Origin, folder: Path) -> bool:
    """Returns whether a record of format 1 may have called its data public only because of its name.

    That holds for `iu_xray`, and for `demo` if the model knows words that the demo lacks. Under any other
    name, only the user's own setting made a data set public.
    """
    names = {origin.dataset, origin.started_from}
    if "demo" in names and "iu_xray" not in names:
        demo_words = {*SPECIALS, *split_words(" ".join(all_sentences()))}
        return not demo_words.issuperset(Vocabulary.load(folder / "vocabulary.json").tokens)
    return "iu_xray" in names
