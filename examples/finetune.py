"""Fine-tunes a model's int4 experts with PEFT's LoRA and transformers' Trainer, on the manual that ships with Python.

It fails unless the loss on held-out text falls, and the saved adapter gives the same logits in stock transformers.
"""

import argparse
import sys
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from expertway.transformers import from_pretrained

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a folder or a hub id")
parser.add_argument("--output", default="adapter", help="the folder for the adapter")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--length", type=int, default=256, help="the tokens of one step")
args = parser.parse_args()
if args.steps < 1 or not 2 <= args.length <= 4096:
    parser.error("--steps must be at least 1, and --length from 2 to 4096")

# Some topics repeat others, which would put held-out text among the training text.
paragraphs = list(dict.fromkeys(f"{each}\n\n" for topic in topics.values() for each in topic.split("\n\n")))
tokens = torch.tensor(
    [token for ids in AutoTokenizer.from_pretrained(args.model)(paragraphs).input_ids for token in ids]
)
rows = tokens.unfold(0, args.length, args.length)
torch.manual_seed(0)
samples = [{"input_ids": row, "labels": row} for row in rows[torch.randperm(len(rows))]]
held_out, training = samples[:4], samples[4:]

model = from_pretrained(args.model, quantize="int4")
targets = ["experts.gate_up_proj", "experts.down_proj"]
model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules=[], target_parameters=targets))
model.print_trainable_parameters()

settings = TrainingArguments(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=1,
    per_device_eval_batch_size=1,
    learning_rate=1e-3,
    gradient_checkpointing=True,
    logging_steps=5,
    save_strategy="no",
    label_names=["labels"],
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(model, settings, train_dataset=training, eval_dataset=held_out)
before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
model.save_pretrained(args.output)
print(f"The held-out loss went from {before:.3f} to {after:.3f}.")

# The comparison is in float32, since in 16 bits a rounding can send a token to another expert.
with torch.no_grad():
    sample = held_out[0]["input_ids"][None, :32]
    ours = model.to("cpu", torch.float32)(sample).logits
    stock = AutoModelForCausalLM.from_pretrained(args.model, experts_implementation="eager")
    stock.load_state_dict(model.unload().dequantize().state_dict(), assign=True)
    effect = (stock(sample).logits - ours).abs().max()
    error = (PeftModel.from_pretrained(stock, args.output)(sample).logits - ours).abs().max()
print(f"Stock transformers' logits differ by up to {error:.1e} with the adapter, and by {effect:.1e} without it.")
if not (after < before and error <= effect / 1000):
    sys.exit("FAILED")
