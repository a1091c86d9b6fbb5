"""Times BERTScore on every run's predictions for a split, beside the bert-score package, which you install.

python benchmarks/bertscore_speed.py data/demo/predictions
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from bert_score import BERTScorer

from medreport.metrics.bertscore import LAYER, BertScore

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("predictions", type=Path)
parser.add_argument("--split", default="test")
options = parser.parse_args()
tables = map(pd.read_parquet, sorted(options.predictions.glob(f"*/*/{options.split}.parquet")))
runs = [(list(table["prediction"]), [each[0] for each in table["reference"]]) for table in tables]
package = BERTScorer("distilbert-base-uncased", LAYER, lang="en", rescale_with_baseline=True, device="cpu")
scores = {}
for name, score in {"medreport": BertScore(), "bert-score": lambda *run: package.score(*run)[2]}.items():
    started = time.process_time()
    scores[name] = np.concatenate([score(*run) for run in runs])
    print(f"{name}: {time.process_time() - started:.0f} s of CPU for {len(runs)} runs", flush=True)
print(f"The largest difference is {abs(scores['medreport'] - scores['bert-score']).max():.1e}.")
