"""The file that `report -o` and `diagnose -o` write."""

import json
import resource
from pathlib import Path

import pytest
import torch

from rlmetrics import RLTracker
from tests.diagnosis.test_cases import simulated
from tests.support.runs import command, take_steps


@pytest.fixture(params=["report", "diagnose"])
def write(request):
    take_steps(RLTracker(log_dir="run"), range(1))
    batch = simulated()
    sides = {name: batch[name][0].tolist() for name in ("trainer_logprobs", "sampler_logprobs")}
    Path("dump.jsonl").write_text(json.dumps(sides) + "\n")
    source = "run" if request.param == "report" else "dump.jsonl"
    return lambda output: command(request.param, source, "-o", output)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.py", "import torch\n"),
        ("slurm-7.out", "step 1 reward 0.5\n"),
        ("just-opened.log", ""),
        ("feed.xml", "<feed/>"),
        ("log.html", '{"step": 1, "reward": 0.5}\n'),
    ],
)
def test_no_other_file_is_replaced(write, name, content):
    Path(name).write_text(content)
    Path("link.html").symlink_to(name)
    for output in (name, "link.html"):
        result = write(output)
        assert result.exit_code == 2 and f"{output} exists and is no HTML file" in result.output
    assert Path(name).read_text() == content


@pytest.mark.parametrize("name", ["report.html", "new/folder/page"])
def test_a_page_is_written_and_replaced_whole(write, name):
    assert write(name).exit_code == 0
    Path(name).chmod(0o640)
    Path(name).write_text("<!DOCTYPE html>earlier")
    with Path(name).open() as reader:
        assert write(name).exit_code == 0
        assert reader.read() == "<!DOCTYPE html>earlier"
    assert Path(name).read_text().rstrip().endswith("</html>")
    assert Path(name).stat().st_mode & 0o777 == 0o640


def test_the_page_of_the_users_own_dump_shows_its_tokens():
    batch = simulated()
    batch["trainer_logprobs"] = batch["trainer_logprobs"].roll(1, 1)
    batch["token_ids"] += 1_234_000
    torch.save(batch, "dump.pt")
    assert command("diagnose", "dump.pt", "-o", "page.html").exit_code == 1
    assert ", token 1234" in Path("page.html").read_text()


def test_a_write_that_fails_leaves_the_earlier_page(write):
    write("pages/report.html")
    page, limits = Path("pages/report.html").read_text(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(page) // 2, limits[1]))
    try:
        result = write("pages/report.html")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.exit_code == 2 and "report.html" in result.output
    assert [path.read_text() for path in Path("pages").iterdir()] == [page]
