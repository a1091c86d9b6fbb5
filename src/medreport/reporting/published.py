"""The figures that the two papers print, and the rule for when they may be shown.

published.csv is copied from the tables of the papers in `CREDITS`, with JIMA's percentages as shares.
"""

import csv
from functools import cache
from importlib.resources import files

from medreport.reporting.scores import Key, Scores

CREDITS = {
    "token-mixer": "Yang et al., Token-Mixer: Bind Image and Text in One Embedding Space for Medical Image "
    "Reporting, IEEE Transactions on Medical Imaging",
    "jima": "Joint Imbalance Adaptation for Radiology Report Generation (JIMA), anonymous ACL submission",
}

# A method as a paper names it → the experiment that reruns it here.
EXPERIMENTS = {
    "text-to-text": "text_to_text",
    "baseline": "baseline",
    "+ tailored decoder": "tailored_decoder",
    "+ alternative training": "alternative_training",
    "Token-Mixer": "token_mixer",
    "pretrained text encoder": "tm_pretrained_text",
    "Transformer decoder": "tm_cross_attention",
    "L(V) or L(T)": "tm_v_or_t",
    "L(V)+L(T)": "tm_v_plus_t",
    "L(Yv)+L(Yt)": "tm_mixed_only",
    **{f"lambda={share}%": f"tm_lambda_{share}" for share in (0, 25, 50, 75, 100)},
    "JIMA": "jima",
    "JIMA full": "jima",
    **{f"JIMA -task{task}": f"jima_no_task{task}" for task in (1, 2, 3)},
    "R2Gen": "r2gen",
    "CMN": "cmn",
    "WCL": "wcl",
    "CMM+RL": "cmm_rl",
    "RRG": "rrg",
    "TIMER": "timer",
    "RATCHET": "ratchet",
}

Figures = dict[str, dict[Key, float]]  # by method


def beside(scores: Scores, paper: str, tables: tuple[str, ...]) -> tuple[str, Figures]:
    """The number and figures of the first of `tables` that may stand beside `scores`, if any."""
    if scores.protocol == "r2gen" and scores.split == "test" and not scores.dataset.synthetic:
        for table in tables:
            if figures := _load().get((paper, table, scores.dataset.name)):
                return table, figures
    return "", {}


def spelling(key: Key) -> Key:
    """Labellers and papers write class names in different ways."""
    name = key.klass.lower().replace("_", " ").replace("cardio.", "cardiomediastinum")
    return key._replace(klass=name)


@cache
def _load() -> dict[tuple[str, str, str], Figures]:
    tables: dict[tuple[str, str, str], Figures] = {}
    text = files("medreport.reporting").joinpath("published.csv").read_text(encoding="utf-8")
    for row in csv.DictReader(text.splitlines()):
        metric, subset = row["metric"], row["subset"]
        if row["table"] not in ("VI", "VII"):
            key = Key(metric, subset)
        elif subset.endswith(" average"):
            key = Key(f"clinical_{metric}_{subset.removesuffix(' average')}")
        else:
            key = spelling(Key(f"clinical_{metric}", klass=subset))
        table = tables.setdefault((row["paper"], row["table"], row["dataset"]), {})
        table.setdefault(row["method"], {})[key] = float(row["value"])
    return tables
