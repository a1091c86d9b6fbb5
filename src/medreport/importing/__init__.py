"""Makes a model folder from a checkpoint that the code of R2Gen, CMN or Token-Mixer wrote."""
