"""A real model on real text.

`python tests/support/granite.py FILE` saves a 26 MB sample for machines that cannot fetch the model.
"""

import sys
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def load():
    """The model, with transformers' default experts, and 512 tokens of Python's reference manual."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = " ".join(topics["objects"].split() + topics["execmodel"].split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :512]
    assert tokens.shape == (1, 512)
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16), tokens


@torch.no_grad()
def run(model, tokens):
    """The loss, and as arguments of `ew.experts` 8 experts of a middle layer with all that the layer was given."""
    module, inputs = model.model.layers[12].block_sparse_moe.experts, []
    with module.register_forward_pre_hook(lambda module, args: inputs.extend(args)):
        loss = model(tokens, labels=tokens, use_cache=False).loss.item()
    x, ids, topk_weights = inputs
    # The slots of the other experts are unused.
    tensors = (x, ids.clamp(max=8), topk_weights, module.gate_up_proj[:8], module.down_proj[:8])
    names = ("x", "ids", "topk_weights", "gate_up", "down")
    return loss, {name: tensor.contiguous().clone() for name, tensor in zip(names, tensors, strict=True)}


if __name__ == "__main__":
    (file,) = sys.argv[1:]
    save_file(run(*load())[1], file)
