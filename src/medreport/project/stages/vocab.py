"""Studies -> vocabulary and tokens. A labeller that cannot read the reports is refused before training."""

from medreport.data.encoding import build_vocabulary
from medreport.data.studies import read_studies
from medreport.errors import MedreportError
from medreport.metrics.labellers import check_recognises, get_labeller
from medreport.project.layout import Layout


def run(layout: Layout) -> None:
    plan, studies = layout.plan("vocab"), read_studies(layout.studies)
    for split in ("train", "val"):
        if not (studies["split"] == split).any():
            raise MedreportError(f"The {split} split is empty. Add studies or change how they are split.")
    if labeller := get_labeller(plan["labeller"]):
        check_recognises(
            labeller, [texts[0] for texts in studies.loc[studies["split"] == "train", "reports"]]
        )
    vocabulary = build_vocabulary(
        studies, layout.text, min_count=plan["min_count"], max_length=plan["max_length"]
    )
    print(f"Vocabulary: {len(vocabulary):,} tokens, from the training split.")
