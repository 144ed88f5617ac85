"""Runs one layer of a model with its experts spread over ranks.

torchrun --standalone --nproc-per-node 4 examples/expert_parallel.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from transformers import AutoConfig

import expertway as ew

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a folder or a hub id")
parser.add_argument("--layer", type=int, default=3)
args = parser.parse_args()

if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group("gloo")

config = AutoConfig.from_pretrained(args.model)
experts, hidden, top_k = config.num_local_experts, config.hidden_size, config.num_experts_per_tok
with ew.ExpertGroup(num_experts=experts, max_tokens=64, hidden=hidden, top_k=top_k) as ep:
    layer = ew.MoE.from_pretrained(args.model, layer=args.layer, ep=ep)
    y = layer(torch.randn(64, hidden, dtype=torch.bfloat16, device=ep.device))
    ep.check()
    held, load = ep.local_experts, sum(ep.statistics().expert_load)
    print(f"rank {ep.rank} holds experts {held[0]} to {held[-1]}, ran {load} slots, and got back {list(y.shape)}")
dist.destroy_process_group()
