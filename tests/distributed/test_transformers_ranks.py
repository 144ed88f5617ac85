"""A whole transformers model on an `ExpertGroup`, against the same model in one process."""

import json
import os
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load, load_file, save_file
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import expertway as ew
from support import quantized
from support.checkpoints import SINGLE
from support.packed_checkpoints import gptq
from support.problems import F16, F32
from support.quantized import random_blocks
from support.ranks import with_collectives
from support.reference import assert_same_bits
from support.transformers_checkpoints import COMMON, write_model
from support.two_layers import assert_close, whole

transformers = pytest.importorskip("transformers")
hook = pytest.importorskip("expertway.transformers")

# Three ranks hold 2, 2 and 0 of four experts, or 3, 3 and 2 of eight.
E, H = 4, 64
MXFP4 = {"quant_method": "mxfp4"}


def write(rank, folder, name, settings=None, **sizes):
    """A GPU's rounding would turn near ties in a router, so there each token takes every expert."""
    if rank.device == "cuda":
        sizes |= {"num_experts_per_tok": 8, "topk_group": 2} if name == "deepseek_v3" else {"num_experts_per_tok": E}
    if rank.number == 0:
        write_model(folder, name, settings, **sizes)
    dist.barrier()
    return folder / "plain" if settings is None else folder


def group(rank, experts=E):
    return rank.group(experts, 16, H, 8, sizes="exact", timeout=120)


def both(rank, folder, ep, **options):
    """The model on the group, and in one process."""
    options = {"dtype": F32 if rank.device == "cpu" else F16} | options
    return hook.from_pretrained(folder, ep=ep, **options), hook.from_pretrained(folder, **options).to(rank.device)


def batch(rank, number=None):
    """A rank's tokens. Their number differs, and may be above `max_tokens`."""
    number = rank.number if number is None else number
    shape = [(2, 11), (1, 2), (1, 7)][number]
    return torch.randint(3, 96, shape, generator=torch.Generator().manual_seed(number)).to(rank.device)


@torch.no_grad()
def logits(rank, model):
    return model(batch(rank), use_cache=False).logits


def assert_follows(rank, model, alone, is_fp8=False):
    """A GPU casts the activations that meet FP8 weights, so the suite's measure for such layers applies there."""
    got, want = logits(rank, model), logits(rank, alone)
    if is_fp8 and rank.device == "cuda":
        quantized.assert_matches(got, want.double())
    else:
        assert_close(got.float(), want.float(), rank.device)


def assert_same_state(got, want):
    assert got.keys() == want.keys()
    for key, entry in got.items():
        assert (entry.dtype, entry.shape) == (want[key].dtype, want[key].shape), key
        assert torch.equal(*(each.cpu().flatten().view(torch.uint8) for each in (entry, want[key]))), key


def loads_and_saves(rank, folder, name, settings=None, **options):
    source = write(rank, folder, name, settings)
    with group(rank, 8 if name == "deepseek_v3" else E) as ep:
        model, alone = both(rank, source, ep, **options)
        assert_follows(rank, model, alone, options.get("quantize") == "fp8")
        assert model.num_parameters() == alone.num_parameters()

        state = hook.gather_state(model)
        assert_same_state(state, alone.state_dict() if rank.number == 0 else {})
        model.save_pretrained(folder / "spread", state_dict=state)
        alone.save_pretrained(folder / "alone")
        dist.barrier()
        assert_same_state(load_file(folder / "spread" / SINGLE), load_file(folder / "alone" / SINGLE))
        again = hook.from_pretrained(folder / "spread", ep=ep)
        assert_same_bits(logits(rank, again), want := logits(rank, model))

        for given in (model.state_dict(), alone.state_dict()):
            for key, tensor in (*again.named_parameters(), *again.named_buffers()):
                if ".experts." in key and isinstance(tensor, ew.ExpertTensor):
                    tensor._local_tensor.detach().view(torch.uint8).zero_()
            assert not torch.equal(logits(rank, again), want)
            again.load_state_dict(given)
            assert_same_bits(logits(rank, again), want)


def an_fp8_checkpoint(rank, folder):
    source, generator = write(rank, folder, "qwen3_moe"), torch.Generator().manual_seed(0)

    def to_fp8(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            tensors[key], tensors[f"{key}_scale_inv"] = random_blocks(generator, tensors[key].shape, (128, 128))
        settings = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
        (source / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | settings))

    rewrite(rank, source, to_fp8)
    with group(rank) as ep:
        for options in ({}, {"quantize": "int4", "group_size": 32}):
            model, alone = both(rank, source, ep, **options)
            assert_follows(rank, model, alone, is_fp8=not options)
            assert_same_state(hook.gather_state(model), alone.state_dict() if rank.number == 0 else {})


def case(name, settings=None, marks=(), **options):
    label = "-".join([name, *([settings["quant_method"]] if settings else []), *options.values()])
    return pytest.param(partial(loads_and_saves, name=name, settings=settings, **options), id=label, marks=marks)


def vision_models(rank, folder):
    """Qwen3-VL is published transposed, Step3p7 has a stack for each projection, and ERNIE one list for two modules."""
    text = COMMON | {"moe_intermediate_size": H, "intermediate_size": 32, "pad_token_id": 0, "eos_token_id": 0}
    text |= {"num_experts_per_tok": E, "bos_token_id": 0}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "depth": 1}
    step = {"n_routed_experts": E, "share_expert_dim": 16, "mlp_layer_types": ["sparse"] * 2, "sliding_window": 8}
    ernie = {"moe_num_experts": E, "moe_k": 2, "moe_intermediate_size": [32, 16]}
    configs = {
        "qwen3_vl_moe": (text | {"num_local_experts": E}, vision | {"deepstack_visual_indexes": []}),
        "step3p7": (text | step, vision | {"num_hidden_layers": 1, "num_attention_heads": 2}),
        "ernie4_5_vl_moe": (text | ernie | {"rope_parameters": {"mrope_section": [3, 3, 2]}}, vision),
    }
    auto = transformers.AutoModelForImageTextToText
    for name, (text, vision) in configs.items() if rank.number == 0 else ():
        config = transformers.AutoConfig.for_model(name, text_config=text, vision_config=vision)
        auto.from_config(config).save_pretrained(folder / name)

    def transpose(tensors):
        tensors |= {key: each.mT.contiguous() for key, each in tensors.items() if ".experts." in key}

    with group(rank) as ep:
        for source in (rewrite(rank, folder / "qwen3_vl_moe", transpose), folder / "step3p7"):
            model, alone = both(rank, source, ep, model_class=auto)
            assert_follows(rank, model, alone)
            assert_same_state(hook.gather_state(model), alone.state_dict() if rank.number == 0 else {})
        with pytest.raises(ew.Error, match=r"text_moe.* cannot go on an ExpertGroup: .* ErnieFuseAndSplit"):
            hook.from_pretrained(folder / "ernie4_5_vl_moe", ep=ep, model_class=auto)
        dist.barrier()


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


def reads_and_holds_its_share(rank, folder):
    """Experts stored one by one and stacked, plain and quantised. They make up most of each file."""
    sizes = {"intermediate_size": 2048}
    sources = [
        (write(rank, folder / "listed", "mixtral", **sizes), {}),
        (write(rank, folder / "stacked", "gpt_oss", **sizes), {"quantize": "int8"}),
        (write(rank, folder / "packed", "gpt_oss", MXFP4, **sizes), {}),
    ]
    hook.from_pretrained(sources[0][0], quantize="int8").save_pretrained(folder / "saved")
    dist.barrier()
    with group(rank) as ep:
        share = len(ep.local_experts) / E
        for source, options in [*sources, (folder / "saved", {})]:
            stored = load_file(source / SINGLE)
            routed = sum(tensor.nbytes for key, tensor in stored.items() if ".experts." in key)
            others = (source / SINGLE).stat().st_size - routed
            # This also imports whatever a load needs.
            alone, before = hook.from_pretrained(source, **options), bytes_read()
            model = hook.from_pretrained(source, ep=ep, **options)
            assert share * routed <= bytes_read() - before <= (share + 0.1) * routed + others
            assert held_bytes(model) == share * held_bytes(alone)


def held_bytes(model):
    tensors = (tensor for key, tensor in (*model.named_parameters(), *model.named_buffers()) if ".experts." in key)
    return sum(getattr(tensor, "_local_tensor", tensor).untyped_storage().nbytes() for tensor in tensors)


def loss(model, tokens):
    """A sum, since the ranks have different numbers of tokens."""
    scores = model(tokens, use_cache=False).logits[:, :-1].float()
    return torch.nn.functional.cross_entropy(scores.flatten(0, 1), tokens[:, 1:].flatten(), reduction="sum")


def with_fsdp(rank, model, **options):
    mesh = init_device_mesh(rank.device, (rank.count,))
    for module in (*model.model.layers, model):
        ew.fully_shard(module, mesh=mesh, **options)
    return model


def with_ddp(rank, model):
    return DistributedDataParallel(model)


def compiled_with_ddp(rank, model):
    return DistributedDataParallel(torch.compile(model, fullgraph=True, backend="aot_eager"))


def assert_gradients(rank, model, alone, wrap, precision=None):
    for number in range(rank.count):
        (loss(alone.train(), batch(rank, number)) / rank.count).backward()
    wrapped = wrap(rank, model.train())
    loss(wrapped, batch(rank)).backward()
    for key, parameter in model.named_parameters():
        want = alone.get_parameter(key).grad
        got = whole(parameter.grad)
        if precision or rank.device == "cuda":
            assert (got - want).float().norm() < 0.05 * want.float().norm(), key
        else:
            assert_close(got, want, "cpu")


def trains(rank, folder, name, wrap, reentrant=None, **options):
    with group(rank, 8 if name == "deepseek_v3" else E) as ep:
        model, alone = both(rank, write(rank, folder, name), ep, **options)
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_gradients(rank, model, alone, wrap)
        state = hook.gather_state(model)
        assert_same_state(state, alone.state_dict() if rank.number == 0 else {})


def trains_in_mixed_precision(rank, folder):
    """FSDP casts every parameter but the experts."""
    with group(rank) as ep:
        source = write(rank, folder, "mixtral", num_experts_per_tok=E)
        model, alone = both(rank, source, ep, dtype=F32)
        wrap = partial(with_fsdp, mp_policy=MixedPrecisionPolicy(param_dtype=F16))
        with mock.patch.object(ep, "combine", wraps=ep.combine) as combine:
            assert_gradients(rank, model, alone.to(F16), wrap, F16)
        assert {call.args[0].dtype for call in combine.call_args_list} == {F16}


def assert_generates(rank, model, alone, lengths, **options):
    """Each step's logits are those of one process that is given the same tokens."""
    prompt, length = batch(rank), lengths[rank.number]
    options = {"max_new_tokens": length, "min_new_tokens": length, "do_sample": False, "pad_token_id": 0} | options
    result = model.generate(prompt, return_dict_in_generate=True, output_logits=True, **options)
    assert result.sequences.shape == (len(prompt), prompt.shape[1] + length)
    if "num_beams" not in options:
        with torch.no_grad():
            want = alone(result.sequences[:, :-1], use_cache=False).logits[:, prompt.shape[1] - 1 :]
        assert_close(torch.stack(result.logits, dim=1), want.float(), rank.device)


def generates(rank, folder, name="qwen2_moe", **options):
    """Each rank is the last to finish once, and the ranks need not use the same method."""
    with group(rank) as ep:
        model, alone = both(rank, write(rank, folder, name), ep, **options)
        assert_generates(rank, model, alone, [1, 6, 3])
        assert_generates(rank, model, alone, [2, 1, 5], prefill_chunk_size=3)
        with torch.inference_mode():
            # transformers cannot give Llama 4 a static cache.
            static = {} if name == "llama4_text" else {"cache_implementation": "static", "disable_compile": True}
            methods = [static, {"num_beams": 2}, {"use_cache": False}]
            assert_generates(rank, model, alone, [5, 2, 1], **methods[rank.number])
        assert_follows(rank, model, alone)
        assert_generates(rank, with_fsdp(rank, model), alone, [1, 4, 2])


def generates_compiled(rank, folder):
    with group(rank) as ep:
        model, alone = both(rank, write(rank, folder, "mixtral"), ep)
        model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
        assert_generates(rank, model, alone, [4, 1, 2], cache_implementation="static", disable_compile=True)


def a_fault_in_generate_reaches_all_ranks(rank, folder):
    with group(rank) as ep:
        model = hook.from_pretrained(write(rank, folder, "mixtral"), ep=ep)
        with pytest.raises((ValueError, ew.Error), match="`max_new_tokens` must be"):
            model.generate(batch(rank), max_new_tokens=-1 if rank.number == 1 else 3)
        dist.barrier()


def never_saves_a_part(rank, folder):
    with group(rank) as ep:
        model = hook.from_pretrained(write(rank, folder, "mixtral"), ep=ep)
        state = model.state_dict()
        own = {key: getattr(entry, "_local_tensor", entry) for key, entry in state.items()}
        dense = {key: entry for key, entry in state.items() if ".experts." not in key}
        for saved, given in [(model, None), (model.model, None), *((model, each) for each in (state, own, dense))]:
            if rank.number == 0 or given is None:
                with pytest.raises(ValueError, match=r"the whole of `.*experts\.gate_up_proj`.*gather_state"):
                    saved.save_pretrained(folder / "part", state_dict=given)
        assert not (folder / "part").exists()


@contextmanager
def refused(rank, error, message, experts=E):
    with group(rank, experts) as ep:
        with pytest.raises(error, match=message):
            yield ep
        dist.barrier()


def refusals(rank, folder):
    source = write(rank, folder, "mixtral")
    with pytest.raises(TypeError, match="`ep` is of type int"):
        hook.from_pretrained(source, ep=3)
    with pytest.raises(ValueError, match="`model` has no experts on an ExpertGroup"):
        hook.gather_state(hook.from_pretrained(source))
    with refused(rank, ValueError, "`device_map` is 'auto', but with `ep`") as ep:
        hook.from_pretrained(source, ep=ep, device_map="auto")
    with refused(rank, ValueError, r"`ep` was made for 5 experts, but `model.layers.0.mlp.experts` has 4", 5) as ep:
        hook.from_pretrained(source, ep=ep)
    with refused(rank, ew.Error, "spread over ranks, which 'eager' cannot run") as ep:
        model = hook.from_pretrained(source, ep=ep)
        model.set_experts_implementation("eager")
        logits(rank, model)

    class WithOthers(transformers.MixtralForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.more_experts = torch.nn.Identity()

    class WithTwo(transformers.MixtralForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.draft = transformers.MixtralModel(config)

    for model_class, message in [(WithOthers, r"some of its experts \(Identity\)"), (WithTwo, "`draft` and `model`")]:
        with refused(rank, ew.Error, f"{model_class.__name__} cannot go on an ExpertGroup: {message}") as ep:
            hook.from_pretrained(source, ep=ep, model_class=model_class)


def rewrite(rank, source, change):
    if rank.number == 0:
        tensors = load((source / SINGLE).read_bytes())
        change(tensors)
        save_file(tensors, source / SINGLE)
    dist.barrier()
    return source


def damaged_files(rank, folder):
    """Where a missing expert would shift the others, or only one rank reads what is wrong."""
    key, stack = "model.layers.1.block_sparse_moe.experts.{}.w2.weight", "model.layers.0.mlp.experts.down_proj"
    source = rewrite(rank, write(rank, folder / "a", "mixtral"), lambda tensors: tensors.pop(key.format(1)))
    with refused(rank, ew.Error, r"have 3 tensors like `.*w2.weight`, but must have 4") as ep:
        hook.from_pretrained(source, ep=ep)
    source = write(rank, folder / "b", "gpt_oss")
    rewrite(rank, source, lambda tensors: tensors.update({stack: tensors[stack].repeat(2, 1, 1)}))
    with refused(rank, ew.Error, r"down_proj` has shape \[8, 64, 64\], but config.json gives it 4 experts") as ep:
        hook.from_pretrained(source, ep=ep)
    source = rewrite(
        rank, write(rank, folder / "c", "mixtral"), lambda tensors: tensors[key.format(3)].fill_(torch.nan)
    )
    with refused(rank, ew.Error, "cannot quantise expert 3 of") as ep:
        logits(rank, hook.from_pretrained(source, ep=ep, quantize="int4"))
        ep.check()


def ranks_take_one_commit(rank, folder):
    """The branch has moved between the ranks' lookups."""
    for seed, commit in enumerate("abc"):
        write(rank, folder / commit / "new", "mixtral", vocab_size=96 + 8 * seed)
        if rank.number == 0:
            os.rename(folder / commit / "new" / "plain", folder / (commit * 40))
    dist.barrier()

    def snapshot(name, revision=None, **_):
        return folder / (revision or "abc"[rank.number] * 40)

    with group(rank) as ep, mock.patch("expertway._download.snapshot", snapshot):
        sizes = [None] * rank.count
        dist.all_gather_object(sizes, hook.from_pretrained("some/model", ep=ep).config.vocab_size)
        assert len(set(sizes)) == 1


def training(name, wrap, marks=(), **options):
    label = "-".join(["trains", name, wrap.__name__, *map(str, options.values())])
    return pytest.param(partial(trains, name=name, wrap=wrap, **options), id=label, marks=marks)


slow = pytest.mark.slow
CHECKS = [
    case("qwen2_moe"),
    case("gpt_oss"),
    case("gpt_oss", MXFP4),
    case("qwen3_moe", gptq()),
    case("mixtral", quantize="fp8"),
    case("granitemoe", quantize="int4"),
    *(case(name, marks=slow) for name in ("deepseek_v3", "deepseek_v4", "llama4_text", "nemotron_h", "granitemoe")),
    *(case("qwen3_moe", marks=slow, quantize=format) for format in ("nvfp4", "fp6", "mxfp8", "int8")),
    training("gpt_oss", with_ddp, reentrant=False),
    training("deepseek_v3", with_fsdp, reentrant=True),
    training("qwen2_moe", with_ddp, quantize="fp8"),
    training("llama4_text", with_fsdp, slow),
    training("mixtral", with_fsdp, slow, quantize="int4", reentrant=False),
    training("gpt_oss", compiled_with_ddp, slow),
    training("qwen2_moe", compiled_with_ddp, slow, quantize="int4", reentrant=False),
    pytest.param(vision_models, marks=slow),
    pytest.param(an_fp8_checkpoint, marks=slow),
    pytest.param(trains_in_mixed_precision, marks=slow),
    reads_and_holds_its_share,
    generates,
    pytest.param(partial(generates, name="llama4_text", quantize="int4"), id="generates-llama4-int4", marks=slow),
    pytest.param(generates_compiled, marks=slow),
    a_fault_in_generate_reaches_all_ranks,
    never_saves_a_part,
    refusals,
    damaged_files,
    ranks_take_one_commit,
]


@pytest.mark.parametrize("check", CHECKS)
def test_a_model_on_three_ranks(pool, tmp_path, device, check):
    if getattr(check, "func", check) in (trains, trains_in_mixed_precision):
        with_collectives(pool, 3, device, check, tmp_path)
    elif device == "cuda" and getattr(check, "keywords", {}).get("name") == "deepseek_v4":
        pytest.skip("transformers cannot run this model in float16")
    else:
        pool(3, device, check, tmp_path)
