"""Generates text through the backend: on the GPU if there is one, else on the simulator."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig, TextStreamer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 17  # the prompt's pass, in eager mode, gives the first; each of the others is one launch

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).to(device)

config = CompileConfig(backend="vdcores")
if device == "cpu":
    config = CompileConfig(backend="vdcores", mode=None, options={"target": "tiny"})  # quick to simulate
    config._compile_all_devices = True  # transformers compiles only on accelerators otherwise

chat = [{"role": "user", "content": "What is a compiler?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
model.generate(
    **prompt.to(device),
    min_new_tokens=TOKENS,
    max_new_tokens=TOKENS,
    do_sample=False,
    cache_implementation="static",
    compile_config=config,
    streamer=TextStreamer(tokenizer, skip_prompt=True),
)
