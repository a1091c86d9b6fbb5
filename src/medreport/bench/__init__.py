"""Speed, as ratios against plain code and other libraries."""
