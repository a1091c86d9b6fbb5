"""Names and orders a study's chest radiographs by their pixels, whatever order they were given in.

The thresholds were chosen on IU X-Ray's training studies and on half of the NIH patients.
`benchmarks/view_names.py` measures them.
"""

from collections.abc import Sequence

from medreport.inference.study import StudyImage

_LIKELY_FRONTAL = 2.6  # Only 1.4% of IU X-Ray's laterals have a higher frontal likeness.
_LIKELY_LATERAL = 1.6  # Only 0.7% of NIH's frontals have a lower one.


def order_by_content(images: Sequence[StudyImage]) -> list[int]:
    """Returns the images' indices with the most frontal-looking first. Their pixels settle a tie."""
    keys = [(-image.appearance.frontal_likeness, image.pixels.tobytes()) for image in images]
    return sorted(range(len(images)), key=keys.__getitem__)


def guess_views(images: Sequence[StudyImage], known_views: Sequence[str]) -> list[str]:
    """Returns the known views, with a guess for each other radiograph whose picture allows one.

    Beside a frontal image, weaker evidence is enough to call a radiograph lateral, since most studies
    have one of each.
    """
    views = list(known_views)
    for index in order_by_content(images):
        appearance = images[index].appearance
        if views[index] or not appearance.radiograph:
            continue
        if "frontal" in views:
            views[index] = "" if appearance.frontal_score else "lateral"
        elif appearance.frontal_likeness >= _LIKELY_FRONTAL:
            views[index] = "frontal"
        elif appearance.frontal_likeness < _LIKELY_LATERAL:
            views[index] = "lateral"
    return views
