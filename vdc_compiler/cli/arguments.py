"""The flags of every command. Parsing them needs no transformers, so `--help` and `--version` work without it."""

import argparse
import os
from collections.abc import Callable
from importlib.metadata import version
from math import inf
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..ir.expr.index import round_up
from ..ir.schedule import ENGINES
from ..ir.target import MAX_LAUNCH_ROWS, TARGETS
from .bench.case import Case, OffloadAmount
from .gate import GATE_STEPS
from .models import SHAPES

T = TypeVar("T")

WEIGHTS = "bf16", "int8", "int4", "awq", "act-order", "q4_k", "nf4", "mxfp4", "fp8", "lossless"
STAGES = ("lower", "legalise", "fuse", "decompose", "place", "synchronise", "allocate")

_MODEL = f"a shape ({', '.join(SHAPES)}), a name on the Hugging Face Hub, or a local folder"
_DTYPES = {"auto": None, "bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_SCENARIOS = {
    "uneven": "time one long request among short ones, against equal ones",
    "lora": "time an adapter for each request, against none",
    "paged": "time a paged cache, against a contiguous one",
}


def _within(least: float, most: float, kind: Callable[[str], Any] = float) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= kind(text) <= most:
            raise argparse.ArgumentTypeError(f"must be at least {least}" + f" and at most {most}" * (most < inf))
        return kind(text)

    return number


def _at_least(least: int) -> Callable[[str], int]:
    return _within(least, inf, int)


def _several(one: Callable[[str], T]) -> Callable[[str], list[T]]:
    def comma_separated(text: str) -> list[T]:
        return list(map(one, text.split(",")))

    return comma_separated


def prompt_and_capacity(text: str) -> tuple[int, int]:
    """The live tokens and the cache's capacity, which must also hold the steps that are timed and judged."""
    live, _, given = text.partition("/")
    least = _at_least(1)(live) + GATE_STEPS
    return int(live), _at_least(least)(given) if given else round_up(least, Case.capacity)


def _amount(text: str) -> OffloadAmount:
    if text.endswith("%"):
        return OffloadAmount(fraction=_within(0.001, 100)(text[:-1]) / 100)
    if not text.upper().endswith("GB"):
        raise argparse.ArgumentTypeError("must be a budget such as 12GB, or a share such as 1.5%")
    return OffloadAmount(_within(0.001, inf)(text[:-2]) * 1e9)


def _host(name: str) -> str:
    if not name:  # which a socket would take for every address
        raise argparse.ArgumentTypeError("must not be empty")
    return name


def _target(name: str) -> str:
    if name not in TARGETS:
        raise argparse.ArgumentTypeError(f"must be among {', '.join(TARGETS)}")
    return name


def _dtype(name: str) -> torch.dtype | None:
    if (name := _SHORT_DTYPES.get(name, name)) not in _DTYPES:
        raise argparse.ArgumentTypeError(f"must be among {', '.join(_DTYPES)}")
    return _DTYPES[name]


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        "vdc", description="Run, serve, inspect and time the vdcores backend of torch.compile."
    )
    top.add_argument("--version", action="version", version=f"vdc {version('vdc-compiler')}")
    commands = top.add_subparsers(dest="command", required=True)
    running = commands.add_parser("run", help="stream a model's answer to a prompt")
    serving = commands.add_parser("serve", help="serve a model behind OpenAI's API")
    checking = commands.add_parser("check", help="run the accuracy gate on a model, and name the stage that fails it")
    dumping = commands.add_parser("dump", help="print the schedule of one decode step; needs no GPU and no weights")
    timing = commands.add_parser("bench", help="time one decode step against tuned Inductor and the memory's floor")
    tracing = commands.add_parser("trace", help="record every engine's timeline for one decode step on the GPU")
    for command in (checking, dumping, tracing):
        command.add_argument("--batch", type=_at_least(1), default=1, help="requests in the step (default: 1)")
    for command in (running, serving, checking, dumping, tracing):
        command.add_argument("--dtype", type=_dtype, help=f"{', '.join(_DTYPES)} (default: the checkpoint's)")

    for command in (running, serving):
        command.add_argument("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a local folder")
        drafts = command.add_mutually_exclusive_group()
        drafts.add_argument("--draft", metavar="MODEL", help="speculate with this smaller model of the same tokenizer")
        drafts.add_argument("--lookup", action="store_true", help="speculate with what followed the last tokens before")
        drafts.add_argument(
            "--mtp", action="store_true", help="speculate with the model's own head for a further token"
        )
    for command in (running, serving, timing):
        command.add_argument("--draft-tokens", type=_at_least(1), help="at most (default: 4; 7 for lookup)")

    running.add_argument("--prompt", required=True)
    running.add_argument("--tokens", type=_at_least(1), default=256, help="new ones, at most (default: 256)")
    running.add_argument("--temperature", type=_within(0, inf), help="0 is greedy (default: the model's)")
    running.add_argument("--top-k", type=_at_least(0), help="0 is no limit (default: the model's)")
    running.add_argument("--top-p", type=_within(0, 1), help="(default: the model's)")
    running.add_argument("--seed", type=_within(0, 1 << 63, int), help="for sampling (default: a random one)")
    running.add_argument("--raw", action="store_true", help="continue the prompt, without the model's chat template")

    serving.add_argument(
        "--host", type=_host, default="127.0.0.1", help="(default: 127.0.0.1, which only this machine reaches)"
    )
    serving.add_argument("--port", type=_within(0, 65535, int), default=8000, help="0 is any free one (default: 8000)")
    serving.add_argument(
        "--api-key",
        default=os.environ.get("VDC_API_KEY"),
        help="that clients must send (default: $VDC_API_KEY, or none)",
    )
    serving.add_argument("--name", help="of the model, in the API (default: MODEL)")
    serving.add_argument(
        "--rows", type=_within(1, MAX_LAUNCH_ROWS, int), help="requests that run at once (default: 64; 4 with no GPU)"
    )
    serving.add_argument(
        "--context", type=_at_least(16), help="tokens of a prompt and its answer (default: the model's)"
    )
    serving.add_argument(
        "--cache-gb", type=_within(1e-6, 1e6), help="for the KV cache (default: most of the free memory)"
    )

    checking.add_argument("model", metavar="MODEL", help=_MODEL)
    checking.add_argument(
        "--sms", type=_at_least(1), help="the budget of SMs (default: all; the simulator has a tiny GPU)"
    )

    dumping.add_argument("model", metavar="MODEL", help=f"{_MODEL}; or file.py:function, or an exported .pt2")
    dumping.add_argument("--context", type=_at_least(1), default=1024, help="the cache's capacity (default: 1024)")
    dumping.add_argument("--target", choices=TARGETS, default="h100", help="the GPU to plan for (default: h100)")
    dumping.add_argument("--sms", type=_at_least(1), help="the budget of SMs (default: all)")
    dumping.add_argument("--format", choices=("text", "json", "cuda", "dot", "html"), default="text")
    dumping.add_argument("--stage", choices=STAGES, help="show the program after this pass")
    dumping.add_argument("--layer", type=_at_least(0), help="show only this layer")
    dumping.add_argument("--sm", type=_at_least(0), help="show only this SM (default for the streams: 0)")
    dumping.add_argument("--engine", choices=ENGINES, help="show only this engine")
    dumping.add_argument(
        "--trust-code", action="store_true", help="read a .pt2 with torch.export.load, which runs code from the file"
    )

    timing.add_argument("models", metavar="MODEL", nargs="*", default=["llama-3.2-1b", "llama-3.1-8b"], help=_MODEL)
    timing.add_argument("--batch", type=_several(_at_least(1)), help="such as 1,8 (default: 1; 8 if requests differ)")
    timing.add_argument(
        "--prompt",
        type=_several(prompt_and_capacity),
        help="live tokens, each perhaps with the cache's capacity, such as 4096,128/32768 (default: 128/1024; "
        "16384 with --uneven, 512 with --serve)",
    )
    timing.add_argument("--weights", choices=WEIGHTS, help="of linear layers and experts (default: bf16)")
    kinds = timing.add_mutually_exclusive_group()
    kinds.add_argument("--generate", action="store_true", help="time a prompt and 300 tokens against eager instead")
    kinds.add_argument("--decode", action="store_true", help="time a token of vdc_compiler.decode instead")
    kinds.add_argument(
        "--serve", action="store_true", help="time vdc serve instead, for --batch users (default: 1,8,32)"
    )
    kinds.add_argument(
        "--speculate",
        nargs="?",
        const="",
        metavar="DRAFT",
        help="time cycles of prompt lookup instead, or of a draft model",
    )
    for name, about in _SCENARIOS.items():
        kinds.add_argument(f"--{name}", dest="scenario", action="store_const", const=name, help=about)
    kinds.add_argument("--ablate", action="store_true", help="also time the step with each optimization off")
    kinds.add_argument(
        "--sms", type=_several(_at_least(1)), default=[], help="time these budgets instead, such as 8,66"
    )
    kinds.add_argument(
        "--targets", type=_several(_target), default=[], help="time this GPU within these others' limits"
    )
    kinds.add_argument(
        "--offload", type=_amount, help="time a budget for HBM, such as 12GB, or a share on the host, such as 1.5%%"
    )
    timing.add_argument("--no-inductor", action="store_true", help="skip the baseline, which compiles for minutes")
    timing.add_argument("--json", action="store_true", help="print the raw figures, and not a table")

    tracing.add_argument("model", metavar="MODEL", help=_MODEL)
    tracing.add_argument("--format", choices=("json", "html"), default="json", help="for Perfetto, or a web page")
    tracing.add_argument("--output", type=Path, help="(default: trace.json or trace.html)")
    return top
