"""One vLLM engine on a random model, and what is measured on it. vLLM must not have been imported yet."""

import json
import os
import time
from collections import Counter
from pathlib import Path
from typing import Any

import random_model
import torch

PROMPT_TOKENS, FIRST_STEPS, TIMED_STEPS = 32, 8, 64
CHECKED_STEPS, PROFILED_KERNELS = 4, 16


class Engine:
    def __init__(
        self, format: str, is_ours: bool, layers: int, batches: list[int], folder: Path, **options: Any
    ) -> None:
        os.environ |= {"EXPERTWAY_VLLM": str(int(is_ours)), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        from vllm import LLM
        from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

        @register_model_loader("random")
        class Loader(BaseModelLoader):
            def download_model(self, model_config: Any) -> None:
                """There are no files."""

            def load_weights(self, model: Any, model_config: Any) -> None:
                writer = random_model.Writer(format, next(model.parameters()).device)
                model.load_weights(writer.tensors(model_config.hf_config))
                torch.cuda.empty_cache()

        (folder / "config.json").write_text(json.dumps(random_model.config(format, layers)))
        tokens = max(8192 + 256, max(batches) * (PROMPT_TOKENS + FIRST_STEPS + TIMED_STEPS + 32))
        settings = {
            "load_format": "random",
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "max_model_len": 8192 + 16,
            "max_num_batched_tokens": 8192,
            "max_num_seqs": max(16, *batches),
            "compilation_config": {"cudagraph_capture_sizes": batches},
            # With a given size of cache, this is only the share that must be free at the start.
            "gpu_memory_utilization": 0.05,
            "kv_cache_memory_bytes": tokens * layers * 2048,
        }
        self.llm = LLM(str(folder), **settings | options)
        (ours,) = self.llm.apply_model(_layers_on_expertway)
        assert ours == layers * is_ours, f"Expertway runs {ours} of {layers} layers"

    def _generate(self, batch: int, length: int, steps: int, forces: bool = False, **options: Any) -> tuple[float, Any]:
        """The seconds and the results. If it `forces` them, a sequence repeats the first token of its prompt."""
        from vllm import SamplingParams

        generator = torch.Generator().manual_seed(batch)
        prompts = torch.randint(random_model.CONFIG["vocab_size"], (batch, length), generator=generator).tolist()
        options |= {"temperature": 0, "max_tokens": steps, "ignore_eos": True, "detokenize": False}
        sampling = [SamplingParams(allowed_token_ids=prompt[:1] if forces else None, **options) for prompt in prompts]
        start = time.perf_counter()
        results = self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
        return time.perf_counter() - start, results

    def prefill(self, batch: int) -> float:
        """Milliseconds for 8192 tokens in `batch` prompts."""
        return 1e3 * self._generate(batch, 8192 // batch, 1)[0]

    def decode(self, batch: int) -> float:
        """Milliseconds for a step, from the difference between a long reply and a short one."""
        short, _ = self._generate(batch, PROMPT_TOKENS, FIRST_STEPS)
        long, results = self._generate(batch, PROMPT_TOKENS, FIRST_STEPS + TIMED_STEPS)
        last_tokens = {result.outputs[0].token_ids[-1] for result in results}
        assert len(last_tokens) > batch // 2, "the sequences have become alike, and so have their experts"
        return 1e3 * (long - short) / TIMED_STEPS

    def prefill_logprobs(self, batch: int) -> list[float]:
        _, results = self._generate(batch, 8192 // batch, 1, prompt_logprobs=0)
        pairs = (zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True) for result in results)
        return [row[token].logprob for own in pairs for token, row in own]

    def decode_logprobs(self, batch: int) -> list[float]:
        """Those of 64 tokens at each step. Both engines are made to write the same replies."""
        _, results = self._generate(
            batch, PROMPT_TOKENS, 1 + CHECKED_STEPS, forces=True, logprob_token_ids=list(range(64))
        )
        return [
            row[token].logprob for result in results for row in result.outputs[0].logprobs[1:] for token in range(64)
        ]

    def profile(self, case: str, batch: int) -> dict[str, float]:
        """The microseconds of the kernels that take longest, in a prefill or in a step."""
        steps = 1 if case == "prefill" else 1 + TIMED_STEPS // 4
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            self._generate(batch, 8192 // batch if case == "prefill" else 1, steps)
        times: Counter[str] = Counter()
        for event in profiler.profiler.kineto_results.events():
            if event.device_type() == torch.autograd.DeviceType.CUDA:
                times[event.name()[:90]] += event.duration_ns()
        return {name: round(ns / 1e3 / steps, 1) for name, ns in times.most_common(PROFILED_KERNELS)}


def _layers_on_expertway(model: Any) -> int:
    methods = (
        getattr(module, "quant_method", None)
        for name, module in model.named_modules()
        if name.endswith("routed_experts")
    )
    return sum(type(method).__module__.startswith("expertway.") for method in methods)
