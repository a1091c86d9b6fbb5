from pathlib import Path

from medreport.metrics.labellers import get_labeller
from medreport.metrics.labelling.table import label_file
from medreport.metrics.standalone import Options, score_file

Path("reports.csv").write_text("id,report\na,Possible pneumonia. No effusion.\nb,The heart is enlarged.\n")
frame = label_file(Path("reports.csv"), Path("labels.csv"))
print(list(frame.columns), Path("labels.csv").read_text())
print(get_labeller("rules")(["Small left effusion. No pneumothorax."]).tolist())

torn, intact = "The ligament is torn.", "The ligament is intact."
print(get_labeller("knee.py:Knee")([torn, intact, "Blurred."]).tolist())
Path("knees.csv").write_text(f"id,reference,prediction\na,{torn},{torn}\nb,{intact},{torn}\n")
results = score_file(Path("knees.csv"), Options(labeller="knee.py:Knee", metrics=["clinical"]))
for row in results.query("metric == 'clinical_f1_micro'").itertuples():
    print(row.subset, f"{row.value:.6f}", row.signature)
