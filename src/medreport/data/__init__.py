"""From raw files to the studies table, tokens, images and cached features."""
