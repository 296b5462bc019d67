"""Counts the lines of device code that the families of decoders in the tests use, and those that they share."""

import re
import sys
from pathlib import Path

import torch
import transformers

import vdc_compiler
from vdc_compiler.cli.models import build
from vdc_compiler.cli.static_step import forward
from vdc_compiler.cli.workloads import meta_step

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests" / "helpers"))
from families import FAMILIES, GROUPED  # noqa: E402


def code_lines(text: str) -> int:
    return sum(bool(re.match(r"\s*(?!//|#pragma once|#include)\S", line)) for line in text.splitlines())


templates = {path.name: path.read_text() for path in (ROOT / "vdc_compiler" / "templates").rglob("*.cuh")}
lines = {name: code_lines(text) for name, text in templates.items()}
families = {"llama": ("llama", GROUPED), "qwen3": ("qwen3", GROUPED)} | FAMILIES
used = {}
for name, (family, settings) in families.items():
    if "attn_implementation" not in settings:  # such an entry repeats a family with other attention
        model = build(transformers.AutoConfig.for_model(family, **settings), torch.bfloat16, "meta")
        step = meta_step(model, batch=1, capacity=64)
        (plan,) = vdc_compiler.explain(forward, *step.arguments, options={"fallback": "error"})._plans
        used[name] = {file for file, text in templates.items() if text.splitlines()[0] in plan.cuda}
        written = sum(map(lines.get, used[name]))
        print(f"{name:<10} {written} lines of templates, {code_lines(plan.cuda) - written} generated")

users = {file: sum(file in files for files in used.values()) for file in templates}
common, in_all = (sum(lines[file] for file, n in users.items() if n >= least) for least in (len(used), 1))
print(f"in common: {common} of {in_all} lines ({common / in_all:.0%})")
print(f"for one family only: {sum(lines[file] for file, n in users.items() if n == 1)} lines")
