# Settings live in params.yaml and presets.yaml. The plan stage checks them and writes, for every other stage,
# a file with the settings and a fingerprint of the code that it uses. A stage reruns when its own file changes.
# dataset.json has the facts about the data set that several stages need.
# The links are symbolic links to the user's files that params.yaml names. See docs/pipeline.md.
vars:
  - package: src/medreport  # where the medreport code lies
  - project_format: 2  # an earlier one needs medreport upgrade

stages:
  plan:
    matrix: {data: ["${dataset}"]}
    cmd: medreport stage plan
    deps:
      - ${package}
      - presets.yaml
    params:
      - params.yaml:
    outs:
      - data/${item.data}/plan: {cache: false, persist: true}
      - data/${item.data}/imports: {cache: false, persist: true}  # links to the files that your own code imports

  fetch:
    matrix: {data: ["${dataset}"]}
    cmd: medreport stage fetch ${item.data}
    deps:
      - data/${item.data}/plan/fetch.json
    outs:
      - data/${item.data}/fetched: {cache: false, persist: true}  # a download resumes

  ingest:
    matrix: {data: ["${dataset}"]}
    cmd: medreport stage ingest ${item.data}
    deps:
      - data/${item.data}/plan/ingest.json
      - data/${item.data}/fetched
      - data/${item.data}/links/path
      - data/${item.data}/links/images
      - data/${item.data}/links/reports
      - data/${item.data}/links/split_file
    outs:
      - data/${item.data}/studies.parquet: {persist: true}  # an unchanged table keeps its bytes
      # Not cached, so that a clone or a deleted data folder is ingested again, with any archives unpacked.
      - data/${item.data}/studies.skipped.csv: {cache: false}
      - data/${item.data}/image_folder.txt: {cache: false}

  check:
    matrix: {data: ["${dataset}"]}
    cmd: medreport stage check ${item.data}
    deps:
      - data/${item.data}/plan/check.json
      - data/${item.data}/plan/dataset.json
      - data/${item.data}/links/labeller
      - data/${item.data}/studies.parquet

  vocab:
    matrix: {data: ["${dataset}"]}
    cmd: medreport stage vocab ${item.data}
    deps:
      - data/${item.data}/plan/vocab.json
      - data/${item.data}/studies.parquet
    outs:
      - data/${item.data}/text

  features:  # the cache itself, in data/cache, is too large for DVC to copy
    matrix: {data: ["${dataset}"]}
    cmd: medreport stage features ${item.data}
    deps:
      - data/${item.data}/plan/features.json
      - data/${item.data}/links/train
      - data/${item.data}/studies.parquet
      - data/${item.data}/text
    outs:
      - data/${item.data}/features

  train: &train
    matrix: {data: ["${dataset}"], experiment: "${experiments}", seed: "${seeds}"}
    cmd: medreport stage train ${item.data} ${item.experiment} ${item.seed}
    deps:
      - data/${item.data}/plan/train/${item.experiment}.json
      - data/${item.data}/features/${item.experiment}.json
      - data/${item.data}/studies.parquet
      - data/${item.data}/text
    outs:
      - data/${item.data}/runs/${item.experiment}/${item.seed}

  repeat:  # further seeds for some experiments
    <<: *train
    matrix: {data: ["${dataset}"], experiment: "${repeat.experiments}", seed: "${repeat.seeds}"}

  continue:  # runs that start from another
    matrix: {data: ["${dataset}"], run: "${continued}", seed: "${seeds}"}
    cmd: medreport stage train ${item.data} ${item.run.name} ${item.seed}
    deps:
      - data/${item.data}/plan/train/${item.run.name}.json
      - data/${item.data}/features/${item.run.name}.json
      - data/${item.data}/runs/${item.run.start_from}/${item.seed}/model
      - data/${item.data}/studies.parquet
      - data/${item.data}/text
    outs:
      - data/${item.data}/runs/${item.run.name}/${item.seed}

  predict:
    matrix: {data: ["${dataset}"]}
    cmd: medreport stage predict ${item.data}
    deps:
      - data/${item.data}/plan/predict.json
      - data/${item.data}/runs
    outs:
      - data/${item.data}/predictions: {persist: true}  # the stage redoes only what is stale

  score:
    matrix: {data: ["${dataset}"]}
    cmd: medreport stage score ${item.data}
    deps:
      - data/${item.data}/plan/score.json
      - data/${item.data}/plan/dataset.json
      - data/${item.data}/links/labeller
      - data/${item.data}/studies.parquet
      - data/${item.data}/predictions
    outs:
      - reports/${item.data}/results.csv: {cache: false}
      - reports/${item.data}/gaps.csv: {cache: false}

  track:
    matrix: {data: ["${dataset}"]}
    cmd: medreport stage track ${item.data}
    deps:
      - data/${item.data}/plan/track.json
      - data/${item.data}/plan/dataset.json
      - data/${item.data}/runs
      - data/${item.data}/predictions
      - reports/${item.data}/results.csv
    outs:
      - data/${item.data}/tracked.txt: {cache: false}  # a clone lacks it, and so fills its own MLflow store

  tables:  # also refreshes reports/joined, which all data sets share
    matrix: {data: ["${dataset}"]}
    cmd: medreport stage tables ${item.data}
    deps:
      - data/${item.data}/plan/tables.json
      - data/${item.data}/plan/dataset.json
      - data/${item.data}/studies.parquet
      - data/${item.data}/text
      - data/${item.data}/runs
      - data/${item.data}/predictions
      - reports/${item.data}/results.csv
      - reports/${item.data}/gaps.csv
    outs:
      - reports/${item.data}/claims.csv: {cache: false}
      - reports/${item.data}/tables: {cache: false, persist: true}
      - reports/${item.data}/curves.csv: {cache: false, persist: true}
      - reports/${item.data}/metrics: {cache: false, persist: true}
    metrics:
      - reports/${item.data}/validation.json: {cache: false, persist: true}

  page:
    matrix: {data: ["${dataset}"]}
    cmd: medreport stage page ${item.data}
    deps:
      - data/${item.data}/plan/page.json
      - data/${item.data}/plan/dataset.json
      - data/${item.data}/links/labeller
      - data/${item.data}/studies.parquet
      - data/${item.data}/text
      - data/${item.data}/runs
      - data/${item.data}/predictions
      - reports/${item.data}/results.csv
      - reports/${item.data}/tables
      - reports/${item.data}/curves.csv
    outs:
      - reports/${item.data}/index.html: {cache: false}

plots:
  - Validation score:
      template: pipeline/curves.vl.json
      x: epoch
      y: {"reports/${dataset}/curves.csv": validation}
  - Training loss:
      template: pipeline/curves.vl.json
      x: epoch
      y: {"reports/${dataset}/curves.csv": loss}
  - Share of distinct validation reports:
      template: pipeline/curves.vl.json
      x: epoch
      y: {"reports/${dataset}/curves.csv": val_distinct}
