"""Generates text with no host round trip between tokens: on the GPU if there is one, else on the simulator."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig, TextStreamer

import vdc_compiler

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).to(device)

chat = [{"role": "user", "content": "What is a compiler?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
small_gpu = CompileConfig(backend="vdcores", mode=None, options={"target": "tiny"})  # quick to simulate
model.generate(
    **prompt.to(device),
    custom_generate=vdc_compiler.decode,
    max_new_tokens=128 if device == "cuda" else 12,
    do_sample=True,
    temperature=0.7,
    top_p=0.9,
    streamer=TextStreamer(tokenizer, skip_prompt=True),
    compile_config=None if device == "cuda" else small_gpu,
)
