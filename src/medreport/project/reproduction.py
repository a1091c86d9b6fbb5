"""Makes a project from a record, which is a folder with `params.yaml` and `results.csv`, and compares."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ruamel.yaml import YAML

from medreport.errors import MedreportError
from medreport.files import write_text
from medreport.metrics.results import COLUMNS, read_results
from medreport.project.create import init_project
from medreport.project.retraining.narrowing import Values, dataset_of, lineage
from medreport.settings import unknown

MARK = ".reproduction"  # in a project whose params.yaml may be written over
TOLERANCE = 1e-6
_KEYS = [name for name in COLUMNS if name not in ("value", "low", "high")]
_SHOWN = ("bleu4", "cider", "clinical_f1_macro")


def settings_for(values: Values, raw: Path, split_file: Path | None, only: Sequence[str]) -> Values:
    """A record's settings, on the user's files. `only` keeps some experiments and what they start from."""
    data = dataset_of(values)
    if data.get("split_file") and not split_file:
        raise MedreportError(f"These results are on a given split. Pass --split-file: {data['split_file']}.")
    paths = {"path": raw, "split_file": split_file}
    for path in paths.values():
        if path and not path.expanduser().exists():
            raise MedreportError(f"{path} does not exist.")
    given = {key: path and path.expanduser().resolve().as_posix() for key, path in paths.items()}
    values = values | {"datasets": {values["dataset"]: data | given}}
    if not only:
        return values

    known = [*values["experiments"], *(run["name"] for run in values["continued"])]
    kept = set()
    for experiment in only:
        if experiment not in known:
            raise unknown("experiment", experiment, known)
        first, later = lineage(values, experiment)
        kept |= {*first, *(run["name"] for run in later)}
    repeated = [each for each in values["repeat"]["experiments"] if each in kept]
    return values | {
        "experiments": {key: each for key, each in values["experiments"].items() if key in kept},
        "continued": [run for run in values["continued"] if run["name"] in kept],
        "repeat": {"experiments": repeated, "seeds": values["repeat"]["seeds"] if repeated else []},
    }


def make_project(folder: Path, values: Values) -> None:
    """A folder that an earlier reproduction made is used again, so that its runs are kept."""
    if not (folder / MARK).is_file():
        init_project(folder)
        write_text(folder / MARK, "")
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.representer.sort_base_mapping_type_on_output = False  # the experiments' order is the tables'
    yaml.dump(values, text)
    write_text(folder / "params.yaml", text.getvalue())


def compare(recorded: Path, fresh: Path) -> tuple[bool, str]:
    """Whether two results tables agree on the experiments of the second, and how they differ if not."""
    then, now = read_results(recorded), read_results(fresh)
    then = then[then["experiment"].isin(now["experiment"])]
    if not now["metric"].str.endswith("_p_vs_baseline").any():  # the baseline was left out
        then = then[~then["metric"].str.endswith("_p_vs_baseline")]
    both = then.merge(now, "outer", _KEYS, suffixes=("", "_now"), indicator="where")
    old, new = (both[[f"{name}{side}" for name in ("value", "low", "high")]] for side in ("", "_now"))
    shared = both["where"] == "both"
    same = shared & np.isclose(old, new, rtol=0, atol=TOLERANCE, equal_nan=True).all(axis=1)
    runs = len(now[["experiment", "seed"]].drop_duplicates())
    if same.all():
        return True, f"All {len(both):,} scores of {runs} run{'s' * (runs > 1)} equal those in {recorded}."

    lines = [f"{(shared & ~same).sum():,} of {shared.sum():,} scores differ from those in {recorded}."]
    if not shared.all():
        lines.append(
            f"{(~shared).sum():,} are in one table only, or were scored on other studies or by other rules. "
            "Compare the `signature` columns. METEOR is left out without java."
        )
    shown = both[shared & ~same & both["metric"].isin(_SHOWN) & (both["subset"] == "all")]
    if len(shown):
        columns = ["experiment", "seed", "split", "protocol", "metric", "value", "low", "high", "value_now"]
        lines.append(shown[columns].round(3).to_string(index=False))
    return False, "\n".join(lines)
