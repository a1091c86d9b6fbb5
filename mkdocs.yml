site_name: medreport
site_dir: dist/site
use_directory_urls: false  # so that it opens from the disk
theme: {name: readthedocs, highlightjs: false}
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
nav:
  - index.md
  - Tutorial: tutorial.md
  - How to:
      - Use your own data: own-data.md
      - Use labels without reports: labels-alone.md
      - Read exports: exports.md
      - Other languages: languages.md
      - Test an idea: experiments.md
      - Add a method: new-method.md
      - Fine-tune: fine-tuning.md
      - Import a checkpoint: importing.md
      - Use a model: using.md
      - Share a project or a model: sharing.md
      - Serve a model: serving.md
      - Run on GPUs and clusters: gpu.md
      - Sweep and retrain: flows.md
      - Compare runs in MLflow: mlflow.md
      - Run a blinded review: review.md
      - Enter ReXrank: rexrank.md
      - Upgrade a project: upgrade.md
      - Work on medreport: development.md
  - Reference:
      - pipeline.md
      - settings.md
      - data.md
      - methods.md
      - decoding.md
      - grounded.md
      - peers.md
      - approximations.md
      - pretrained.md
      - context.md
      - scores.md
      - labellers.md
      - tables.md
      - report-page.md
      - library.md
      - api.md
  - Results:
      - reproduction.md
      - published-scores.md
      - ablations.md
      - results.md
      - labeller-agreement.md
      - speed.md
