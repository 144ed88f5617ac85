"""PEFT's LoRA on a model whose experts are spread over ranks, against the same model in one process."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import expertway as ew
from support.peft_models import adapted, from_pretrained, peft
from support.problems import F32
from support.reference import assert_matches
from support.transformers_checkpoints import TOKENS, logits, write_model
from support.two_layers import whole

pytestmark = pytest.mark.cpu


def loss(model, number):
    tokens = TOKENS[:, : 9 + number] + number
    return model(tokens, labels=tokens, use_cache=False).loss


def with_fsdp(model):
    return ew.fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def trains(rank, folder, name, wrap, options):
    """The three ranks hold 2, 2 and 0 experts."""
    if rank.number == 0:
        write_model(folder, name)
    dist.barrier()
    with rank.group(4, 16, 64, 8, sizes="exact", timeout=120) as ep:

        def load(ep):
            return from_pretrained(folder / "plain", dtype=F32, ep=ep, **options)

        model, alone = adapted(load(ep)), adapted(load(None))
        for number in range(rank.count):
            (loss(alone, number) / rank.count).backward()
        with pytest.raises(ew.Error, match=r"cannot be merged .* without `ep`"):
            model.merge_and_unload()
        model.save_pretrained(own := folder / str(rank.number))
        wrapped = wrap(model)
        loss(wrapped, rank.number).backward()
        adapters = {key: parameter for key, parameter in alone.named_parameters() if parameter.requires_grad}
        assert len(adapters) == 8
        for key, parameter in adapters.items():
            assert_matches(whole(model.get_parameter(key).grad).flatten(), parameter.grad.flatten().double())

        model = peft.PeftModel.from_pretrained(load(ep), own)
        assert_matches(logits(model), logits(alone).double())
        settings = {"max_new_tokens": 1 + rank.number, "do_sample": False, "pad_token_id": 0}
        assert torch.equal(model.generate(TOKENS, **settings), alone.generate(TOKENS, **settings))
        with pytest.raises(ew.Error, match=r"`modules_to_save` .* spread over ranks"):
            adapted(load(ep), target_modules=["q_proj"], target_parameters=None, modules_to_save=["experts"])
        if options:
            with pytest.raises(ew.Error, match="cannot be decoded"):
                model.dequantize()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "wrap", "options"),
    [
        ("qwen3_moe", DistributedDataParallel, {}),
        ("gpt_oss", DistributedDataParallel, {"quantize": "int4"}),
        ("mixtral", with_fsdp, {"quantize": "fp8"}),
    ],
)
def test_an_adapter_trains_saves_and_generates_on_three_ranks(pool, tmp_path, name, wrap, options):
    pool(3, "cpu", trains, tmp_path, name, wrap, options)
