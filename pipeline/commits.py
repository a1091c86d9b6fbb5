"""The project's git commits."""

import subprocess

from medreport.errors import MedreportError


def resolve(revision: str) -> str:
    """The full id of a commit that holds the pipeline."""
    try:
        commit = git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
        for name in ("dvc.yaml", "params.yaml", ".dvc/config"):
            git("cat-file", "-e", f"{commit}:{name}")
    except MedreportError:
        raise MedreportError(
            f"This trains from a git commit, and {revision} names none that holds dvc.yaml, params.yaml and "
            ".dvc/config. Check the name, or commit the project's files, leaving out its data."
        ) from None
    return commit


def uncommitted(commit: str) -> list[str]:
    """The settings and code that differ from `commit`."""
    return git(
        "diff", "--name-only", commit, "--", "params.yaml", "presets.yaml", "dvc.yaml", "src", "*.py"
    ).splitlines()


def fetch(commit: str) -> None:
    """Makes sure that this clone has a commit that was made on another machine."""
    try:
        resolve(commit)
    except MedreportError:
        try:
            git("fetch", "--all", "--quiet")
            resolve(commit)
        except MedreportError:
            raise MedreportError(
                f"A worker's clone cannot fetch the commit {commit[:10]}. Push it to that clone's remote."
            ) from None


def git(*args: str) -> str:
    try:
        done = subprocess.run(["git", *args], capture_output=True, encoding="utf-8", stdin=subprocess.DEVNULL)
    except OSError as error:
        raise MedreportError(f"Cannot run git: {error.strerror}.") from None
    if done.returncode:
        raise MedreportError(f"git failed: {done.stderr.strip()}")
    return done.stdout.strip()
