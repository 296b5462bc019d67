import json

import pytest
from support import QWEN3, explain_step

from vdc_compiler.cli.main import main
from vdc_compiler.runtime.nvrtc import compile_cuda


@pytest.fixture
def folder(tmp_path):
    QWEN3.config().save_pretrained(tmp_path)
    return str(tmp_path)


def test_dump_of_a_named_shape(capsys):
    assert main(["dump", "llama-3.2-1b", "--sm", "9", "--batch", "2"]) == 0
    summary, load, compute = capsys.readouterr().out.split("engine of SM 9")
    assert "launches   1" in summary and "fallbacks  0" in summary
    assert "tiles from slot" in load and "after #" in compute and " store " in compute


def test_json_is_what_explain_gives(folder, capsys):
    assert main(["dump", folder, "--format", "json", "--context", "64", "--sms", "5", "--target", "gh200"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts == explain_step(QWEN3, capacity=64, sms=5, target="gh200").to_dict()
    assert (facts["version"], facts["launches"], facts["fallbacks"]) == (1, 1, [])
    assert facts["schedules"][0]["sms"] == 5 and facts["bytes_loaded"] > 0 and facts["predicted_us"] > 0


def test_the_cuda_is_complete(folder, capsys):
    assert main(["dump", folder, "--format", "cuda", "--target", "rtx6000pro"]) == 0
    assert compile_cuda(capsys.readouterr().out, arch=120).cubin


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), ("{", "Expecting"), ("[]", "model_type"), ('{"model_type": "x"}', "x")],
)
def test_a_bad_folder_gets_one_line(tmp_path, capsys, content, cause):
    if content:
        (tmp_path / "config.json").write_text(content)
    assert main(["dump", str(tmp_path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("vdc: cannot read the model") and cause in line


@pytest.mark.gpu
def test_bench(folder, capsys):
    assert main(["bench", folder, "--no-inductor"]) == 0
    heading, row = capsys.readouterr().out.splitlines()[-2:]
    assert "of floor" in heading and row.endswith("pass")
