"""Installs the package into fresh environments outside the checkout, and runs the callback."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from tests.support.browser import browser, open_page
from tests.support.ranks import ROOT

PROJECT = """
import sys
import callbacks, lightning as L, rlmetrics, torch
from rlmetrics.callbacks import RLMetricsCallback

class Module(L.LightningModule):
    def setup(self, stage):
        self.layer = torch.nn.Linear(1, 1)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
    def training_step(self, batch):
        return {"loss": self.layer.weight.sum(), "rewards": [callbacks.REWARD]}

callback = RLMetricsCallback(log_dir="logs")
trainer = L.Trainer(accelerator="cpu", max_steps=1, logger=False, callbacks=[callback])
trainer.fit(Module(), [0])
assert trainer.callback_metrics["train/reward"] == 0.25
assert rlmetrics.callbacks.__file__.startswith(sys.prefix), rlmetrics.callbacks.__file__
"""


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A git repository of the working tree, and the wheel and the sdist built from it."""
    folder = tmp_path_factory.mktemp("sources")
    repository = folder / "repository"
    for name in ("rlmetrics", "callbacks"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, repository / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, repository)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *command, cwd=repository)
    build = "-m", "build", "--no-isolation", "--wheel", "--sdist", "--outdir", folder, repository
    run(sys.executable, *build, cwd=folder)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{repository.as_uri()}"}


def test_a_checkout_without_symbolic_links_builds_the_same_wheel(sources, tmp_path):
    run(
        "git",
        "clone",
        "-c",
        "core.symlinks=false",
        sources["git"].removeprefix("git+"),
        "plain",
        cwd=tmp_path,
    )
    assert (tmp_path / "plain" / "rlmetrics" / "callbacks").is_file()
    run(sys.executable, "-m", "build", "--no-isolation", "--wheel", cwd=tmp_path / "plain")
    (wheel,) = tmp_path.glob("plain/dist/*.whl")
    assert sorted(zipfile.ZipFile(wheel).namelist()) == sorted(
        zipfile.ZipFile(sources["wheel"]).namelist()
    )


def test_the_wheel_holds_one_typed_package_with_every_module(sources):
    names = {
        name for name in zipfile.ZipFile(sources["wheel"]).namelist() if "dist-info" not in name
    }
    modules = {str(path.relative_to(ROOT)) for path in (ROOT / "rlmetrics").rglob("*.py")}
    modules |= {
        f"rlmetrics/{path.relative_to(ROOT)}" for path in (ROOT / "callbacks").rglob("*.py")
    }
    assert names == modules | {
        "rlmetrics/py.typed",
        *(f"rlmetrics/_report/page/{x.name}" for x in (ROOT / "rlmetrics/_report/page").iterdir()),
    }


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_callback_runs_in_a_project_with_its_own_callbacks_file(sources, tmp_path, source):
    environment = tmp_path / "environment"
    venv.create(environment)
    python = environment / "bin" / "python"
    # The dependencies are borrowed, to spare gigabytes. The editable install is not: it needs a
    # .pth file, and those are not read from a folder that is added by another one.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = "install", "--no-deps", "--no-build-isolation", "--ignore-installed", sources[source]
    run(python, "-m", "pip", *install, cwd=tmp_path)
    (tmp_path / "callbacks.py").write_text("REWARD = 0.25\n")
    (tmp_path / "train.py").write_text(PROJECT)
    run(python, "train.py", cwd=tmp_path)
    if source != "sdist":
        run(environment / "bin" / "rlmetrics", "report", "logs", cwd=tmp_path)
        assert "<h1>" in (tmp_path / "report.html").read_text()
        rows = "".join(f"{step},{step / 50}\n" for step in range(30))
        (tmp_path / "log.csv").write_text(f"step,reward\n{rows}")
        checked = run(environment / "bin" / "rlmetrics", "check", "log.csv", cwd=tmp_path)
        assert "OK" in checked and "rising" in checked
        run(environment / "bin" / "rlmetrics", "report", "log.csv", cwd=tmp_path)
        with browser() as chromium:
            open_page(chromium, tmp_path / "report.html", 1366)
            chromium.implicitly_wait(10)
            assert chromium.find_elements("tag name", "canvas")
