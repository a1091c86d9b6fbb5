"""Prepares a data set's labels and boxes for `medreport evaluate`, in the classes of a labeller."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from medreport.data.boxes import Box, read_boxes
from medreport.data.sentences import join_with_and
from medreport.data.study_labels import (
    CLASS_NAMES,
    LABEL_NAMES,
    check_chosen_names,
    has_labels_alone,
    match_classes,
    study_labels,
)
from medreport.errors import MedreportError
from medreport.inference.pointing import point_at_findings
from medreport.methods.base import Method
from medreport.metrics.labellers import get_labeller
from medreport.metrics.labelling.given import labels_as_reference


class Annotations:
    """The labels of studies that have no reports, and the boxes on the scored ones. Either may be missing.

    `classes` gives the class of some of the data's labels, or of its boxes' findings.
    """

    studies: pd.DataFrame  # If they have labels alone, those now stand in the column `reports`.
    notes: list[str]  # They say what was renamed or left out.

    def __init__(
        self,
        studies: pd.DataFrame,
        is_scored: pd.Series,
        boxes: Path | None,
        classes: Mapping[str, str],
        labeller_name: str,
        device: str,
    ) -> None:
        labeller = get_labeller(labeller_name, device)
        if labeller is None:
            raise MedreportError(
                "Labels and boxes are matched to a labeller's classes, so --labeller cannot be none."
            )
        self.labeller = labeller
        self.studies = studies
        self.notes = []
        self._chosen = {**studies.attrs.get(CLASS_NAMES, {}), **classes}
        self._boxes: list[Box] = []
        self._class_of: dict[str, str] = {}

        all_boxes, unplaced = read_boxes(boxes, studies[is_scored]) if boxes else ([], 0)
        box_names = sorted({box.finding for box in all_boxes})
        check_chosen_names(self._chosen, [*studies.attrs.get(LABEL_NAMES, ()), *box_names])
        if has_labels_alone(studies):
            labels = study_labels(studies, labeller.classes, classes)
            references = [[labels_as_reference(labeller.classes, row)] for row in labels.values]
            self.studies = studies.assign(reports=pd.Series(references, studies.index, object))
            self.notes += labels.notes
        if unplaced:
            self.notes.append(f"Boxes that are left out, since they are on no scored image: {unplaced:,}.")
        if all_boxes:
            self._match_boxes(all_boxes, box_names)

    def point(self, model: Method, scored: pd.DataFrame) -> list[list[dict[str, Any]]]:
        """Returns the column `pointing` of the model's predictions for the scored studies."""
        return point_at_findings(model, scored, self._boxes, self._class_of)

    def _match_boxes(self, boxes: list[Box], names: list[str]) -> None:
        """Keeps the boxes whose finding has a class, other than the normal one."""
        findings = [cls for cls in self.labeller.classes if cls != self.labeller.normal_class]
        matched = match_classes(names, self.labeller.classes, self._chosen)
        self._class_of = {name: cls for name, cls in matched.items() if cls in findings}
        self._boxes = [box for box in boxes if box.finding in self._class_of]
        if not self._boxes:
            raise MedreportError(
                f"None of the boxes' findings is one of the labeller's ({', '.join(findings)}). Map them "
                "with --classes LABEL=CLASS."
            )
        if unmatched := [name for name in names if name not in self._class_of]:
            listed = join_with_and(unmatched)
            self.notes.append(f"Boxes that are left out, since they match no class: those of {listed}.")
