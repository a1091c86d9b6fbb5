"""The blinded review: a sample of two runs for clinicians to judge, and the tally of their ratings."""
