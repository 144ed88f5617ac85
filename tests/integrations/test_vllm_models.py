"""vLLM's whole engine on tiny models, against transformers."""

import functools
from unittest import mock

import pytest
import torch

from support import vllm_stand_ins
from support.engine_formats import FORMATS
from support.engine_models import assert_calls_match, assert_close_to_transformers, write, write_adapter
from support.vllm_layers import logged

# One worker takes them all, since its processes are slow to start.
pytestmark = [pytest.mark.cpu, pytest.mark.long, pytest.mark.xdist_group("vllm")]

PROMPT, NEW_TOKENS, VOCABULARY = list(range(5, 53)), 4, 96
CASES = [(name, kind) for name in ("qwen3_moe", "deepseek_v3") for kind in ("bf16", "fp8", "ct int4", "ct mxfp4")]
CASES += [("qwen3_moe", "gptq"), ("gpt_oss", "bf16"), ("gpt_oss", "mxfp4")]
# An engine that is collected destroys the process group.
STARTED = []


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return functools.cache(lambda *case: write(tmp_path_factory.mktemp("model"), *case))


def start(rank, folder, **options):
    from vllm import LLM

    with logged() as lines:
        llm = LLM(
            str(folder),
            dtype="bfloat16",
            tensor_parallel_size=rank.count,
            distributed_executor_backend="external_launcher",
            skip_tokenizer_init=True,
            enforce_eager=True,
            compilation_config={"custom_ops": ["none"]},
            enable_prefix_caching=False,
            kv_cache_memory_bytes=2**22,
            max_model_len=64,
            max_logprobs=VOCABULARY,
            use_tqdm_on_load=False,
            **{"max_num_batched_tokens": 64, "max_num_seqs": 2} | options,
        )
    assert [line.partition(" (")[0] for line in lines] == ["Expertway runs model.layers.{0-1}.mlp.experts"][
        rank.number :
    ]
    STARTED.append(llm)
    return llm


def complete(llm, adapters):
    """For a request with each of `adapters`: its tokens, and each one's log-probabilities of the next."""
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=VOCABULARY, prompt_logprobs=VOCABULARY
    )
    prompts = [{"prompt_token_ids": PROMPT} for _ in adapters]
    for result in llm.generate(prompts, sampling, use_tqdm=False, lora_request=adapters):
        rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
        logprobs = torch.tensor([[row[token].logprob for token in range(VOCABULARY)] for row in rows])
        yield torch.tensor([[*PROMPT, *result.outputs[0].token_ids][:-1]]), logprobs


def generate(llm, adapter=None):
    """The tokens, each one's log-probabilities of the next, and the arguments and result of each layer's experts."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    def recorded(self, x, topk_weights, topk_ids, **others):
        y = forward(self, x, topk_weights, topk_ids, **others)
        calls.append([each.clone() for each in (x, topk_ids, topk_weights, y)])
        return y

    calls, forward = [], RoutedExperts.forward_modular
    vllm_stand_ins.calls.clear()
    with mock.patch.object(RoutedExperts, "forward_modular", recorded):
        (result,) = complete(llm, [adapter])
    assert len(vllm_stand_ins.calls) == len(calls) == 2 * NEW_TOKENS
    return *result, calls


@torch.no_grad()
def check(llm, folder, adapter=None):
    tokens, got, calls = generate(llm, adapter)
    assert_calls_match(folder, calls)
    assert_close_to_transformers(folder, tokens, got)


def agree(rank, folder, options):
    check(start(rank, folder, **options), folder)


def update(rank, folder, other):
    llm = start(rank, folder, moe_backend="marlin")

    def addresses():
        return llm.apply_model(lambda model: {name: each.data_ptr() for name, each in model.named_parameters()})

    before = addresses()
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(other)})
    check(llm, other)
    assert addresses() == before


def with_dummy_weights(rank, folder, backend):
    _, logprobs, _ = generate(start(rank, folder, moe_backend=backend, load_format="dummy"))
    assert logprobs.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bf16", "fp8", "ct int4"])
def test_the_engine_runs_with_dummy_weights(in_vllm, written, kind):
    in_vllm(1, with_dummy_weights, written("qwen3_moe", kind), FORMATS[kind].backend)


@pytest.mark.slow
def test_the_engine_reloads_weights(in_vllm, written):
    in_vllm(1, update, written("qwen3_moe", "ct int4"), written("qwen3_moe", "ct int4", 1))


@pytest.mark.parametrize(
    ("ranks", "name", "kind"),
    [
        # The quick tests have each case once, and start one set of processes.
        pytest.param(ranks, *case, marks=[] if ranks == ("tp", "ep")[number % 2] else [pytest.mark.slow])
        for ranks in ("one rank", "tp", "ep")
        for number, case in enumerate(CASES)
    ],
)
def test_a_model_agrees_with_transformers(in_vllm, written, ranks, name, kind):
    options = {"enable_expert_parallel": ranks == "ep", "moe_backend": FORMATS.get(kind, FORMATS["gptq"]).backend}
    in_vllm(1 if ranks == "one rank" else 2, agree, written(name, kind), options)


@torch.no_grad()
def adapt(rank, folder, adapters, options):
    from vllm.lora.request import LoRARequest

    limits = {"max_loras": 2, "max_cpu_loras": 3, "max_lora_rank": 8, "max_num_seqs": 4, "max_num_batched_tokens": 256}
    # On the CPU, vLLM's wrapper of the head cannot give a prompt's log-probabilities.
    llm = start(rank, folder, enable_lora=True, lora_target_modules=["experts", "o_proj"], **limits, **options)
    is_3d = options.get("enable_mixed_moe_lora_format", False)
    requests = [LoRARequest(each.name, n, str(each), is_3d_lora_weight=is_3d) for n, each in enumerate(adapters, 1)]
    check(llm, adapters[0], requests[0])

    # The last adapter must wait for a slot, and so takes one that another has used.
    vllm_stand_ins.calls.clear()
    results = list(complete(llm, [None, *requests]))
    for merged, result in zip([folder, *adapters], results, strict=True):
        assert_close_to_transformers(merged, *result)
    # The bound would show an adapter that was dropped.
    with pytest.raises(AssertionError):
        assert_close_to_transformers(adapters[1], *results[0])
    batches = [len(given["lora"].adapter_ids) for _, given in vllm_stand_ins.calls]
    assert (
        batches[::2]
        == batches[1::2]
        == [3 * len(PROMPT), *[3] * (NEW_TOKENS - 1), len(PROMPT), *[1] * (NEW_TOKENS - 1)]
    )


@pytest.mark.parametrize(
    ("ranks", "name", "kind", "options"),
    [
        (2, "qwen3_moe", "ct int4", {}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (2, "qwen3_moe", "fp8", {"enable_expert_parallel": True}),
                (2, "qwen3_moe", "bf16", {"fully_sharded_loras": True}),
                (2, "gpt_oss", "mxfp4", {}),
                (2, "gpt_oss", "mxfp4", {"enable_mixed_moe_lora_format": True}),
                (2, "gpt_oss", "bf16", {"enable_expert_parallel": True}),
                (1, "qwen3_moe", "bf16", {}),
            ]
        ),
    ],
)
def test_adapters_agree_with_merged_models(in_vllm, written, tmp_path_factory, ranks, name, kind, options):
    """Only the last adapter is for attention, where vLLM on the CPU gives tokens without one that of the last slot."""
    folder, settings = written(name, kind), [{"rank": 8}, {"rank": 4}, {"adapts": "o_proj.weight"}]
    adapters = [write_adapter(tmp_path_factory.mktemp("lora"), folder, n, **own) for n, own in enumerate(settings)]
    in_vllm(ranks, adapt, folder, adapters, options | {"moe_backend": FORMATS.get(kind, FORMATS["gptq"]).backend})
