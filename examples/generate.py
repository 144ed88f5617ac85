"""Generates text with a transformers model whose experts run on Expertway."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import expertway.transformers  # noqa: F401 (registers experts_implementation="expertway")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="Explain a Mixture-of-Experts layer in two sentences.")
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a folder or a hub id")
parser.add_argument("--max-new-tokens", type=int, default=80)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16, experts_implementation="expertway")
model.to("cuda" if torch.cuda.is_available() else "cpu")

chat = [{"role": "user", "content": args.prompt}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**inputs, max_new_tokens=args.max_new_tokens, do_sample=False, streamer=streamer)
