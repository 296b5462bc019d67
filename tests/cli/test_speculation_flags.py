"""The commands' flags for speculation, on the CPU. Eager mode stands in for the backend."""

import json
import re
from contextlib import nullcontext
from threading import Barrier

import pytest
import torch
from engines import byte_tokenizer, tiny

from vdc_compiler.cli.bench import processes, speculate, timing
from vdc_compiler.cli.bench.case import Case
from vdc_compiler.cli.errors import UsageError
from vdc_compiler.cli.main import main

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.fixture
def saved(tmp_path, monkeypatch):
    def save(name, **changes):
        tiny(name, **{"vocab_size": 261} | changes).save_pretrained(tmp_path / name)
        byte_tokenizer().save_pretrained(tmp_path / name)
        return str(tmp_path / name)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return save


def test_run_gives_the_same_text_and_prints_the_acceptance(saved, capsys):
    command = ["run", model := saved("llama"), "--prompt", "Hello", "--tokens", "9"]
    assert main(command) == 0
    text, progress = capsys.readouterr()
    assert "accepted" not in progress
    for flags, share in ((["--draft", model, "--draft-tokens", "2"], "100"), (["--lookup"], r"\d+")):
        assert main(command + flags) == 0
        ours, progress = capsys.readouterr()
        assert ours == text and progress.count("accepted") == 1
        assert re.search(rf"\n\d+ of [1-9]\d* drafted tokens were accepted \({share}%\)\n$", progress)
    mistakes = {"another vocabulary": ["--draft", saved("mistral", vocab_size=300)], "has none": ["--mtp"]}
    for message, flags in mistakes.items():
        assert main(command + flags) == 1 and message in capsys.readouterr().err


@pytest.mark.parametrize("draft", [False, True])
def test_bench_times_cycles_and_judges_their_tokens(saved, monkeypatch, capsys, draft):
    monkeypatch.setattr(Case, "device", "cpu")
    monkeypatch.setattr(speculate, "_TOKENS", 20), monkeypatch.setattr(speculate, "_ROUNDS", 1)
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "no GPU")
    monkeypatch.setattr(processes, "measure", lambda cases, job: [job(x, Barrier(1), nullcontext()) for x in cases])
    model = saved("qwen3-moe")
    assert main(["bench", model, "--prompt", "9", "--json", "--speculate", *[model] * draft]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    stated = "token, were 2 of 4 accepted" if draft else "token, were 4 of 7 accepted"
    times = ["token", *["draft's token"] * draft, "never accepted", "cycle", "its steps alone", stated]
    assert list(row["ms"]) == times


def test_bench_needs_room_for_some_cycles():
    with pytest.raises(UsageError, match="64 more tokens pass the context of 40"):
        speculate._Run(Case("tiny", prompt=9), tiny(max_position_embeddings=40), 0, prompt_lookup_num_tokens=7)
