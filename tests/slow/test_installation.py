"""Each way to install, under build isolation, into an environment outside the checkout."""

import site
import sys
import venv

import pytest

from tests.commands import ROOT, run
from tests.test_docs import blocks

pytestmark = pytest.mark.slow


def from_git(folder):
    return f"git+{ROOT.as_uri()}"


def from_sdist(folder):
    run("git", "clone", ROOT, folder / "clone")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, folder / "clone")
    return next(folder.glob("*.tar.gz"))


def from_wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", folder, from_sdist(folder))
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize(("source", "cuda"), [(from_sdist, "0"), (from_wheel, "1"), (from_git, "0")])
def test_the_readmes_first_example_runs(source, cuda, tmp_path):
    """Installs what is committed. Only the dependencies are borrowed, since torch is gigabytes."""
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env" / "bin" / "python"
    run(python, "-m", "pip", "install", "--no-deps", "--no-cache-dir", source(tmp_path), PYCCR_CUDA=cuda)
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    assert {"py.typed", "_cuda.pyi", "kernels"} <= {path.name for path in (packages / "pyccr").iterdir()}
    assert not (packages / "kernels").exists()
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    example = blocks((ROOT / "README.md").read_text())[0]
    assert str(packages) in run(python, "-I", "-W", "error:pyccr", "-c", f"{example}\nprint(pyccr.__file__)")
    assert "c++" in run(python, "-I", "-m", "pyccr")
