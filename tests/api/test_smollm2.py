"""`vdc serve` in a process of its own, with real weights on the simulator, and OpenAI's own client."""

import json
import re
import subprocess
import sys
from functools import partial
from math import exp
from pathlib import Path

import openai
import pytest
from servers import metric, wait_until

from vdc_compiler.cli.main import main
from vdc_compiler.serving.api.server import listen

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ""), monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("VDC_API_KEY", "secret")
    command = [Path(sys.executable).with_name("vdc"), "serve", MODEL, "--port", "0", "--rows", "1", "--context", "128"]
    with (log := tmp_path / "log").open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            wait_until(lambda: "Serving" in log.read_text() or process.poll() is not None, seconds=400)
            assert process.poll() is None, log.read_text()
            yield process, log
        finally:
            process.kill()


def test_openais_client(server):
    process, log = server
    started = log.read_text()
    (url,) = re.findall(r"(http://127\.0\.0\.1:\d+)/v1", started)
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0)
    create = partial(client.chat.completions.create, model=MODEL, messages=QUESTION, temperature=0)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()

    answer = create(max_tokens=2, logprobs=True, top_logprobs=3)
    (choice,), logprobs = answer.choices, answer.choices[0].logprobs.content
    assert (choice.message.content, choice.finish_reason, answer.usage.completion_tokens) == (
        "The capital",
        "length",
        2,
    )
    assert [(each.token, bytes(each.bytes)) for each in logprobs] == [("The", b"The"), (" capital", b" capital")]
    assert all(len(each.top_logprobs) == 3 and 0.3 < exp(each.top_logprobs[0].logprob) <= 1 for each in logprobs)

    sampled = [create(max_tokens=2, temperature=2, seed=seed).choices[0].message.content for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]

    rules = {
        "name": "city",
        "schema": {"type": "array", "items": {"enum": ["Rome", "Paris"]}, "minItems": 1, "maxItems": 1},
    }
    answer = create(response_format={"type": "json_schema", "json_schema": rules})
    assert json.loads(answer.choices[0].message.content) == ["Paris"]

    with create(stream=True, extra_body={"ignore_eos": True}) as abandoned:
        assert [next(abandoned).choices[0].delta.content for _ in range(2)] == ["", "The"]
    wait_until(lambda: not metric(url, "vdc_requests_running"))
    assert metric(url, 'vdc_requests_total{reason="cancelled"}') == 1 and not metric(url, "vdc_cache_usage_ratio")

    stream = create(stream=True, stop=["l of Fr"])
    process.terminate()
    chunks = [chunk.choices[0] for chunk in stream]
    assert ("".join(chunk.delta.content or "" for chunk in chunks), chunks[-1].finish_reason) == ("The capita", "stop")
    assert process.wait(60) == 0
    assert "the step for 1 row(s)" in started and log.read_text() == started


def test_mistakes_are_reported_before_the_model_is_read(capsys):
    with listen("127.0.0.1", 0) as taken:
        assert main(["serve", "./missing", "--port", str(taken.getsockname()[1])]) == 1
    assert "cannot listen on port" in capsys.readouterr().err
    assert main(["serve", "./missing", "--api-key", ""]) == 1 and "API key is empty" in capsys.readouterr().err
