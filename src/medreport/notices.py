"""Holds the notices that go with a report wherever it is shown to a person."""

NOTICE = "Written by research software. It is no diagnosis."
UNFAMILIAR = "unlike the images that the model learnt from, so the report may mean nothing"
PROBABILITY_NOTICE = (
    "Each number is the model's estimate of how often the true report of such a study states or suspects the "
    "finding. It is not the chance that the patient has it, and it holds only for studies like those that "
    "the model was trained on. Under 1% rules nothing out, and over 99% proves nothing."
)
MAP_NOTICE = (
    "A map does not locate a finding. On real X-rays, our best model's maps missed it more often than not, "
    "and two other models' did worse than always pointing at its usual place."
)
