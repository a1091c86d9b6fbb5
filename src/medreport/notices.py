"""Holds the notices that go with a report wherever it is shown to a person."""

NOTICE = "Written by research software. It is no diagnosis."
UNFAMILIAR = "unlike the images that the model learnt from, so the report may mean nothing"
MAP_NOTICE = (
    "A map does not locate a finding. On real X-rays, our models' maps did no better than always pointing at "
    "the finding's usual place."
)
