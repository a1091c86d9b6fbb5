"""What bootstrap.py asks of uv and pip. No installer runs."""

import shutil

import pytest

import bootstrap


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Gives the commands that installed PyTorch, each with its pins. Those with a word of `failing` fail."""
    monkeypatch.setattr(bootstrap, "VENV", tmp_path)
    monkeypatch.setattr(bootstrap, "ON_CPU", tmp_path / "cpu-build")
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.delenv("MEDREPORT_TORCH", raising=False)

    def install(programs=(), failing=()):
        asked = []

        def run(*command, pins=""):
            if "-r" in command:
                asked.append((command, pins))
            return not set(failing) & set(command)

        monkeypatch.setattr(bootstrap, "run", run)
        monkeypatch.setattr(bootstrap.shutil, "which", lambda name, path=None: name in ("pip", *programs))
        bootstrap.install()
        return asked

    return install


def test_no_card_means_no_cuda_until_one_is_in_reach_and_then_it_stays(install):
    ((command, pins),) = install()
    assert "--torch-backend=cpu" in command
    assert "\ntorch==" in pins
    assert not any(word in pins for word in ("nvidia", "cuda", "triton"))
    assert install() == []
    ((command, pins),) = install(programs=["sbatch"])
    assert "--reinstall-package=torch" in command
    assert "nvidia-cudnn" in pins
    assert install() == []


def test_a_new_version_is_installed_although_no_pin_changed(install, tmp_path, monkeypatch):
    clone = tmp_path / "clone"
    (clone / "src/medreport").mkdir(parents=True)
    for name in ("requirements.txt", "pyproject.toml"):
        shutil.copy(bootstrap.ROOT / name, clone)
    monkeypatch.setattr(bootstrap, "ROOT", clone)
    for version in ("1.0", "1.1"):
        (clone / "src/medreport/__init__.py").write_text(f'__version__ = "{version}"')
        assert install()
        assert install() == []


def test_without_the_cpu_build_it_takes_the_other_and_without_uv_pip(install):
    assert "nvidia-cudnn" in install(failing=["--torch-backend=cpu"])[-1][1]
    (bootstrap.VENV / "installed").unlink()
    assert install(failing=["uv"])[-1][0][1:3] == ("-m", "pip")
    (bootstrap.VENV / "installed").unlink()
    with pytest.raises(SystemExit, match="failed"):
        install(failing=["-r"])
    assert not (bootstrap.VENV / "installed").exists()
