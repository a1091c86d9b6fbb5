"""Every run's reports for the scored splits, in one process. A file that is up to date is kept."""

from dataclasses import replace

from tqdm import tqdm

from medreport.files import digest, file_digest, read_json, replacing, write_json, write_text
from medreport.project.layout import Layout
from medreport.training.hardware import select_device
from medreport.training.inputs import read_encoded
from medreport.training.model_folder import load_model
from medreport.training.predict import predict
from medreport.training.recipe import Hardware


def run(layout: Layout) -> None:
    plan, hardware = layout.plan("predict"), Hardware(**layout.plan("hardware"))
    device, studies = select_device(hardware), read_encoded(layout.studies, layout.tokens)
    runs, predicted = [(name, seed) for name, seeds in plan["seeds"].items() for seed in seeds], 0
    for experiment, seed in tqdm(runs, "Predicting", unit="run", disable=None):
        folder, model = layout.run(experiment, seed), None
        record = read_json(folder / "run.json")
        # Only now is the run safely recorded: a kill just after training still finds its checkpoint.
        (layout.checkpoints / record["checkpoint"]).unlink(missing_ok=True)
        weights = file_digest(folder / "model" / "weights.safetensors")
        key = digest([record["fingerprint"], weights, plan["decode"], plan["likelihood"], plan["code"]])
        for split in plan["splits"]:
            out = layout.prediction(experiment, seed, split)
            stamp = out.with_suffix(".stamp")
            if out.exists() and stamp.exists() and stamp.read_text() == key + file_digest(out):
                continue
            if model is None:
                model, recipe = load_model(folder / "model")
            search = replace(recipe.train.search, **plan["decode"])
            part = studies[studies["split"] == split]
            reading = part, recipe.train.views, search, layout.cache, hardware.decode_batch
            table = predict(model.to(device), *reading, likelihood=plan["likelihood"])
            cost = {
                "parameters": sum(p.numel() for p in model.parameters()),
                "seconds": table.attrs.pop("seconds") / len(table),
            }
            write_json(out.with_suffix(".cost.json"), cost if model.writes_word_by_word() else {})
            with replacing(out) as scratch:
                table.to_parquet(scratch, index=False)
            write_text(stamp, key + file_digest(out))
        predicted += model is not None
    print(f"Predicted with {predicted} of {len(runs)} runs; the others were up to date.")
