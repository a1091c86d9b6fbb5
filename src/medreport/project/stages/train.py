"""Trains one experiment with one seed. The run's folder gets `model/`, `history.csv` and `run.json`."""

import pandas as pd

from medreport.data.vocabulary import Vocabulary
from medreport.files import digest, file_digest, replacing, write_json
from medreport.project.layout import Layout
from medreport.project.links import linked_digest
from medreport.project.recording import git_commit, recording
from medreport.training.hardware import claim
from medreport.training.inputs import read_encoded
from medreport.training.run import Workplace, checkpoint_path, train
from medreport.training.settings import Hardware, Recipe


def run(layout: Layout, experiment: str, seed: int) -> None:
    plan = layout.plan(f"train/{experiment}")
    recipe = Recipe.of(plan["recipe"], f"experiments.{experiment}")
    data = digest([file_digest(path) for path in (layout.studies, layout.vocabulary, layout.tokens)])
    manifest = file_digest(layout.manifests / f"{experiment}.json")
    inputs = digest(
        [data, manifest, plan["code"], plan["labeller"], linked_digest(layout.links / "train" / experiment)]
    )
    place = Workplace(layout.cache, layout.checkpoints, inputs, Hardware(**layout.plan("hardware")))
    checkpoint = checkpoint_path(recipe, seed, place).name
    record = {
        "dataset": layout.dataset,
        "experiment": experiment,
        "seed": seed,
        "fingerprint": digest([layout.dataset, experiment, checkpoint]),
        "data": data,
        "code": plan["code"],
        "commit": git_commit(),
        "device": claim(place.hardware).type,
        "checkpoint": checkpoint,
        "recipe": recipe.to_dict(),
    }
    clinic = None
    if plan["labeller"] != "none":
        from medreport.project.clinic import make_clinic

        clinic = make_clinic(plan["labeller"])
    studies, vocabulary = read_encoded(layout.studies, layout.tokens), Vocabulary.load(layout.vocabulary)

    with recording(layout, record) as watch, replacing(layout.run(experiment, seed)) as folder:
        progress = train(recipe, seed, studies, vocabulary, folder / "model", place, clinic, watch)
        pd.DataFrame(progress.history or {"epoch": []}).to_csv(folder / "history.csv", index=False)
        write_json(folder / "run.json", {**record, "best_epoch": progress.best_epoch})
    if progress.best_epoch:
        key = f"val_{recipe.train.select}"
        score = progress.history[progress.best_epoch - 1][key]
        print(f"Kept epoch {progress.best_epoch} of {len(progress.history)}, with {key} {score:.3f}.")
