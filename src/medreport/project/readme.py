"""The README of a new project, which tells a colleague how to take it over."""

README = """\
# A medreport project

It trains and compares models that write a medical report from images. They are for research, and their
reports are no diagnosis.

| Where | What |
|---|---|
| `params.yaml` | The data set, the experiments and their settings |
| `reports/<dataset>/` | The scores and the tables. Start at `index.html`, which `dvc repro` writes. |
| `data/<dataset>/` | The studies, models and generated reports. DVC keeps them, and git ignores them. |
| `requirements.txt` | The medreport that this project runs on, and its libraries |

## Take it over

With Python 3.11 or newer, in a clone of this repository:

```sh
python3 -m venv .venv
source .venv/bin/activate
pip install -r requirements.txt  # medreport is not on PyPI, so never install it by its name
dvc pull                         # the studies, models and generated reports
medreport ui                     # the runs, in MLflow
```

The images do not travel with the project. Unless it uses the demo or downloads IU X-Ray, get a copy of the
raw data, and set its `path`, and `images` if they lie elsewhere, under `datasets` in `params.yaml`. Then run
`dvc repro`. It reads the data again, and retrains nothing if the data is the same.

## Hand it over

**`dvc push` sends every report's text, the ids of studies and patients, and the trained models.** For patient
data, choose a remote that may hold it, and keep the raw files outside this folder or in `.gitignore`.

```sh
dvc remote add --default store /shared/folder  # only the first time
medreport upgrade                              # makes requirements.txt name the medreport that you use now
dvc repro
dvc push
git status                                     # must list no raw data
git add . && git commit -m "Hand over" && git push
```
"""
