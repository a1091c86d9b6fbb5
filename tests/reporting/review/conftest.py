import pandas as pd
import pytest
from PIL import Image

from medreport.data.studies import write_studies


@pytest.fixture
def runs(tmp_path):
    """Two predictions files of twelve studies. Run A always says `apple`, as a model writes; B `berry`."""
    ids = [f"zqx{n:02}" for n in range(12)]
    for n, study in enumerate(ids):
        Image.linear_gradient("L").resize((32, 32)).rotate(n * 25).save(tmp_path / f"{study}.png")
    references = [f"Reference {n}: <script>alert(1)</script> & {{{{ 7 * 7 }}}} <5 mm." for n in range(12)]
    studies = {
        "id": ids,
        "patient": ids,
        "split": "val",
        "images": [[tmp_path / f"{study}.png"] for study in ids],
        "image_digests": [[study] for study in ids],
        "reports": [[each] for each in references],
        "normal": [n % 3 == 0 for n in range(12)],
    }
    write_studies(pd.DataFrame(studies), tmp_path / "studies.parquet")
    texts = {
        "mixer": "an apple sign size {} . lungs clear",
        "lookup": "A BERRY sign,  size {}.\nLungs: clear!",
    }
    paths = []
    for name, text in texts.items():
        paths.append(tmp_path / name / "0" / "val.csv")
        paths[-1].parent.mkdir(parents=True)
        predictions = [text.format(n) for n in range(12)]
        pd.DataFrame({"id": ids, "reference": references, "prediction": predictions}).to_csv(paths[-1])
    return paths
