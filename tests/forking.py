"""`dvc`, with each stage forked from a process that has imported PyTorch, to spare each stage that wait."""

import multiprocessing
import os
import shlex
import sys

import dvc.cli
import dvc.stage.run
import pandas  # noqa: F401
import torch  # noqa: F401
from dvc.stage.exceptions import StageCmdFailedError


def stage(command, folder, environment):
    os.chdir(folder)
    os.environ.update(environment)
    sys.argv = shlex.split(command)
    from medreport.commands.main import main

    main()


def run_forked(executable, command, *, cwd, env, **options):
    process = multiprocessing.get_context("fork").Process(target=stage, args=(command, cwd, env))
    process.start()
    process.join()
    if process.exitcode:
        raise StageCmdFailedError(command, process.exitcode)


if __name__ == "__main__":
    dvc.stage.run._run = run_forked
    sys.exit(dvc.cli.main())
