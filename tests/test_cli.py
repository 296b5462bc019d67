import json

import emulator
import pytest
import torch
from support import QWEN3, compiled, explain_step
from torch import nn

from vdc_compiler.cli import bench
from vdc_compiler.cli.main import main
from vdc_compiler.cli.trace import breakdown, events
from vdc_compiler.runtime.launcher import Variant
from vdc_compiler.runtime.nvrtc import compile_cuda
from vdc_compiler.runtime.trace import recording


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


def test_bench_prints_raw_figures_and_fails_with_the_gate(monkeypatch, capsys):
    row = bench.Row("made-up", 2, 1.0, 1.2345678, 1.5, None, 9.0, accurate=False)
    monkeypatch.setattr(bench, "measure", lambda *_, **__: [row])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "none")
    assert main(["bench", "--json"]) == 1
    figures = json.loads(capsys.readouterr().out)
    assert (figures["version"], figures["gpu"], [bench.Row(**own) for own in figures["rows"]]) == (1, "none", [row])


def test_a_trace_has_every_op_in_order(monkeypatch):
    monkeypatch.setattr(Variant, "simulate", emulator.run)
    with recording() as recordings:
        compiled(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 24)), sms=3)(torch.ones(1, 64))
    (recorded,) = recordings
    slices = [event for event in json.loads(json.dumps(list(events(recorded)))) if event["ph"] == "X"]
    assert len(slices) == sum(len(op.sms) for op in recorded.schedule.ops)
    for thread in {event["tid"] for event in slices}:
        moments = [at for e in slices if e["tid"] == thread for at in (e["ts"], round(e["ts"] + e["dur"], 3))]
        assert moments == sorted(moments) and moments[-1] > 0
    assert "waiting for aten.addmm" in breakdown(recorded)


@pytest.mark.gpu
def test_trace(folder, tmp_path, capsys):
    assert main(["trace", folder, "--output", str(tmp_path / "trace.json")]) == 0
    assert "streaming" in capsys.readouterr().out
    assert len(json.loads((tmp_path / "trace.json").read_text())["traceEvents"]) > 100
