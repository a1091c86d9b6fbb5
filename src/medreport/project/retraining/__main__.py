"""The two steps of a retrain that run in its checkout: `recall` or `decide`, and a file for the answer."""

import sys
from pathlib import Path

from medreport.errors import exit_on_error
from medreport.files import write_json
from medreport.project.retraining.candidate import Candidate


def main(step: str, answer: str) -> None:
    candidate = Candidate()
    if step == "recall":
        write_json(Path(answer), candidate.recall())
    else:
        from medreport.project.retraining.decision import decide

        write_json(Path(answer), decide(candidate))


if __name__ == "__main__":
    with exit_on_error():
        main(*sys.argv[1:])
