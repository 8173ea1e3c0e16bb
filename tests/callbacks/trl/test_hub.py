"""What the real Trainer would upload. Only the Hub's client is replaced."""

import shutil
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest

from rlmetrics._record.reader import Record
from tests.callbacks.trl.test_mixin import engine, make, model
from tests.callbacks.trl.test_stops import trainer_of
from tests.support.runs import kept_samples, page_of, text_of

huggingface_hub = pytest.importorskip("huggingface_hub")
__all__ = ["model"]
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*experimental", "ignore:.*pin_memory", "ignore:rlmetrics"
)
PUSHING = {"push_to_hub": True, "hub_model_id": "me/model", "save_strategy": "steps"}


@pytest.fixture
def uploads(monkeypatch):
    """For each upload, the files that pass huggingface_hub's filter."""
    uploaded = []

    def upload_folder(folder_path, ignore_patterns=None, **kwargs):
        names = huggingface_hub.utils.filter_repo_objects(
            (path.relative_to(folder_path).as_posix() for path in Path(folder_path).rglob("*.*")),
            ignore_patterns=ignore_patterns,
        )
        uploaded.append([f"{folder_path}/{name}" for name in names])
        (done := Future()).set_result(None)
        return done

    hub = SimpleNamespace(
        upload_folder=upload_folder, create_repo=lambda name, **_: SimpleNamespace(repo_id=name)
    )
    monkeypatch.setattr("transformers.trainer.hf_api", lambda: hub)
    return uploaded


def lines_files(uploads):
    return {name.split(".")[-2] for names in uploads for name in names if name.endswith(".jsonl")}


@pytest.mark.parametrize("log_dir", ["out", "out/logs/first"])
def test_kept_text_stays_at_home(model, uploads, log_dir):
    config = PUSHING | {"hub_strategy": "all_checkpoints", "max_steps": 2, "save_steps": 1}
    settings = {"keep_samples": True, "log_dir": log_dir}
    trainer = make(
        model, rollout=engine(0.6), settings=settings, per_device_train_batch_size=64, **config
    )
    trainer.train()
    trainer.push_to_hub()
    assert len(uploads) == 5 and lines_files(uploads) == {"steps"}
    assert kept_samples(log_dir) and list(Record(Path(log_dir)).evidence())


def test_the_text_of_an_earlier_release_is_not_pushed_and_still_opens(model, uploads):
    make(model, settings={"keep_samples": True}, max_steps=1, save_strategy="steps").train()
    kept = kept_samples("out")
    for path in Path("out/_rlmetrics").iterdir():  # where it used to be
        path.rename(Path("out/rlmetrics", path.name))
    old = shutil.copytree(Path(__file__).parents[2] / "data" / "record_v1", "out/logs/old")
    tokens = list(Record(Path(old)).evidence())
    assert kept_samples("out") == kept and tokens
    make(model, max_steps=2, **PUSHING).train(resume_from_checkpoint=True)
    assert lines_files(uploads) == {"steps"}
    assert kept_samples("out") == kept and list(Record(Path(old)).evidence()) == tokens
    assert "Step 3 Sample" in text_of(page_of(Path(old)))


def test_a_push_that_would_upload_text_is_left_out_or_refused(model, uploads):
    shutil.copytree(Path(__file__).parents[2] / "data" / "record_v1", "out")
    Path("out/_rlmetrics").touch()
    trainer = make(model, max_steps=1, **PUSHING)
    with pytest.warns(UserWarning, match="a push is left out"):
        trainer.train()
    with pytest.raises(OSError, match="_rlmetrics"):
        trainer.push_to_hub()
    assert uploads == []


def test_the_stopped_state_is_not_pushed(model, uploads):
    trainer = trainer_of(model, 2, save_steps=1, hub_strategy="checkpoint", **PUSHING)
    trainer.train()
    weights = Path("out/model.safetensors").read_bytes()
    assert len(uploads) == 2 and weights == Path("out/checkpoint-1/model.safetensors").read_bytes()
    trainer.push_to_hub()
    assert Path("out/_alarm-step-2").is_dir()
    assert not [name for names in uploads for name in names if "alarm" in name]
