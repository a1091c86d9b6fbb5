site_name: medreport
site_dir: dist/site
use_directory_urls: false  # so that it opens from the disk
theme: {name: readthedocs, highlightjs: false}
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
nav:
  - index.md
  - Start here:
      - tutorial.md
      - concepts.md
      - patient-data.md
  - Data:
      - own-data.md
      - data.md
      - languages.md
  - Training:
      - experiments.md
      - new-method.md
      - pipeline.md
      - settings.md
      - hardware.md
      - flows.md
  - Models:
      - methods.md
      - grounded.md
      - pretrained.md
      - decoding.md
  - Scores:
      - scores.md
      - labellers.md
      - evaluating.md
      - tables.md
  - Using a model:
      - using.md
      - sharing.md
      - library.md
  - Results:
      - reproduction.md
      - published-scores.md
  - development.md
