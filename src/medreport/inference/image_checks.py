"""Decides whether a model may generate a report for an image at all."""

import re
from pathlib import Path

from medreport.data.chest_detector import TRAINED_ON_CHESTS
from medreport.inference.study import DicomHeader, StudyImage
from medreport.methods.base import Method
from medreport.nn.ood import MARGIN, OodDetector

BLANK = "blank"
NO_RADIOGRAPH = "not a chest radiograph, as far as its pixels show"
INVERTED = "a chest radiograph with black and white swapped"
ANOTHER_KIND = "not the kind of image that the model was trained on"

_CHEST_WORDS = {"lung", "lungs", "heart", "cardiac", "pleural", "effusion", "pneumothorax", "cardiomegaly"}
_MIN_CHEST_WORDS = 3
# These list what is ruled out, since hospitals have many words of their own for a radiograph and a chest.
_OTHER_MODALITIES = {
    "BMD", "CT", "ECG", "ES", "GM", "IO", "IVUS", "MG", "MR", "NM", "OCT", "OP", "OPT", "PT", "PX", "RF",
    "RTDOSE", "RTIMAGE", "SEG", "SM", "US", "XA", "XC",
}  # fmt: skip
_OTHER_BODY_PARTS = {
    "ABDOMEN", "ABDOMENPELVIS", "ANKLE", "ARM", "BRAIN", "BREAST", "CALCANEUS", "CLAVICLE", "COCCYX",
    "CSPINE", "ELBOW", "EXTREMITY", "FEMUR", "FINGER", "FOOT", "FOREARM", "HAND", "HEAD", "HIP", "HUMERUS",
    "JAW", "KNEE", "LEG", "LSPINE", "LSSPINE", "NECK", "PATELLA", "PELVIS", "SCAPULA", "SHOULDER", "SKULL",
    "SPINE", "SSPINE", "THIGH", "THUMB", "TOE", "TSPINE", "WRIST",
}  # fmt: skip


class ImageChecker:
    """Judges an image by its appearance, its DICOM header and its distance from the training images."""

    def __init__(self, model: Method, folder: Path) -> None:
        self.ood_detector = OodDetector.load(folder)
        recorded = model.parts.assets.get(TRAINED_ON_CHESTS)
        self._kind_is_guessed = recorded is None
        if self._kind_is_guessed:  # An old or imported model does not say, and is judged by its vocabulary.
            chest_words = _CHEST_WORDS.intersection(model.parts.vocabulary.tokens)
            self.reads_chests = len(chest_words) >= _MIN_CHEST_WORDS
        else:
            self.reads_chests = bool(recorded)
        trunk = model.vision.settings
        self._random_trunk = trunk.weights == "random" or (trunk.name == "tiny" and not trunk.weights)
        self._fine_tuned = trunk.fine_tune

    def reason_to_refuse(self, image: StudyImage, distance: float) -> str:
        """Returns why the image gets no report, or "" if it gets one.

        `distance` is above 1 for an image that is unlike the training images, and 0 without a detector.
        """
        appearance = image.appearance
        if appearance.blank:
            return BLANK
        if self.reads_chests and not self._is_like_training_images(distance):
            if examination := _other_examination(image.header):
                return f"not a chest radiograph, since its DICOM header says {examination}"
            if not appearance.radiograph:
                return INVERTED if appearance.inverted else NO_RADIOGRAPH
        # Another hospital's radiographs may lie far from the training images, above all in random features.
        if self.reads_chests and (appearance.frontal_score or self._random_trunk):
            return ""
        return ANOTHER_KIND if distance > 1 else ""

    def _is_like_training_images(self, distance: float) -> bool:
        """Returns whether an image is so near the training images that its looks and header do not matter."""
        if self.ood_detector is None or self._random_trunk:
            return False  # Random features put many photographs near the radiographs.
        if self._kind_is_guessed:
            return distance < 1  # The model may read chest CT, whose reports have the same words.
        if self._fine_tuned:
            return False  # Fine-tuning on radiographs alone may have blurred what sets photographs apart.
        return distance < 1 / MARGIN  # 99% of the validation images lie this near.


def _other_examination(header: DicomHeader) -> str:
    """Returns the modality or body part that rules out a chest radiograph, or "" if neither does."""
    if (modality := header.modality.strip().upper()) in _OTHER_MODALITIES:
        return modality
    body_part = re.sub("[^A-Z]", "", header.body_part.upper())
    return body_part if body_part in _OTHER_BODY_PARTS else ""
