"""The package's layout, and installing it."""

import shutil
import site
import subprocess
import tomllib
import venv
from pathlib import Path

import pytest

import cmbn

from helpers import ROOT, run_python

PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]


def test_pyproject_lists_every_package():
    roots = [path for path in ROOT.iterdir() if (path / "__init__.py").is_file() and path.name != "benchmarks"]
    directories = [path.parent.relative_to(ROOT) for root in roots for path in root.rglob("__init__.py")]
    assert {"cmbn", *(".".join(("cmbn", *each.parts)) for each in directories)} == set(PACKAGES)


def test_norm_package_imports_without_opencv_and_yaml():
    assert (
        run_python("-c", "import sys; sys.modules.update(cv2=None, yaml=None); import cmbn.models.norm").returncode == 0
    )


def test_public_names_resolve():
    assert {"load", "fit", "convert", "InputError"} <= set(cmbn.__all__)
    assert all(getattr(cmbn, name).__name__ == name for name in cmbn.__all__)


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_command_runs_outside_checkout(origin, tmp_path):
    def run_command(*arguments):
        return subprocess.run(list(map(str, arguments)), check=True, capture_output=True, text=True).stdout

    run_command("git", "clone", ROOT, "clone")
    source = f"git+{(tmp_path / 'clone').as_uri()}"
    if origin == "wheel":
        run_python("-m", "build", "--outdir", "dist", "clone", check=True)
        (source,) = Path("dist").glob("*.whl")
    venv.create("env", with_pip=True)
    # The dependencies are shared through a .pth file, which leaves their editable cmbn inactive.
    (packages,) = Path("env").glob("lib/*/site-packages")
    run_command("env/bin/pip", "install", "--no-deps", source)
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    shutil.rmtree("clone")
    assert str(packages) in run_command("env/bin/python", "-c", "import cmbn; print(cmbn.__file__)")

    printed = run_command("env/bin/cmbn", "train", "--cfg", "yolov4-tiny-cmbn.cfg", "--iterations", 4).splitlines()
    assert [line.split()[:2] for line in printed[1:]] == [["env/bin/cmbn", "detect"], ["env/bin/cmbn", "export"]]
    for line in printed[1:]:
        run_command(*line.split())
    assert Path("runs/detect/0000.jpg").is_file()
    assert Path("runs/yolov4-tiny-cmbn/export/model.weights").stat().st_size == 24_251_276 - 77 * 4 * 3 * (513 + 257)
