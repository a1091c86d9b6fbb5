"""Finds, compares and fetches the project's git commits."""

import subprocess

from medreport.errors import MedreportError

_PIPELINE_FILES = ("dvc.yaml", "params.yaml", ".dvc/config")
_SETTINGS_AND_CODE = ("params.yaml", "presets.yaml", "dvc.yaml", "src", "*.py")


def resolve_commit(revision: str) -> str:
    """Returns the full id of a commit, branch or tag. Raises if that commit does not hold the pipeline."""
    try:
        commit = git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
        for name in _PIPELINE_FILES:
            git("cat-file", "-e", f"{commit}:{name}")
    except MedreportError:
        raise MedreportError(
            f"This trains from a git commit, but {revision} is not a commit with dvc.yaml, params.yaml and "
            ".dvc/config. Check the name, or commit the project's files, leaving out its data."
        ) from None
    return commit


def uncommitted_files(commit: str) -> list[str]:
    """Returns the files of settings and code that differ from `commit`."""
    return git("diff", "--name-only", commit, "--", *_SETTINGS_AND_CODE).splitlines()


def fetch_commit(commit: str) -> None:
    """Makes sure that this clone has a commit that was made on another machine."""
    try:
        resolve_commit(commit)
    except MedreportError:
        try:
            git("fetch", "--all", "--quiet")
            resolve_commit(commit)
        except MedreportError:
            raise MedreportError(
                f"A worker's clone cannot fetch the commit {commit[:10]}. Push it to that clone's remote."
            ) from None


def git(*args: str) -> str:
    """Runs git in the working folder, and returns what it printed."""
    try:
        result = subprocess.run(
            ["git", *args], capture_output=True, encoding="utf-8", stdin=subprocess.DEVNULL
        )
    except OSError as error:
        raise MedreportError(f"Cannot run git: {error.strerror}.") from None
    if result.returncode:
        raise MedreportError(f"git failed: {result.stderr.strip()}")
    return result.stdout.strip()
