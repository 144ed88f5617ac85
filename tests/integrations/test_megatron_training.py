"""Megatron-Core's GPT model on two ranks, under its own DDP, optimisers, schedule and checkpoints."""

import warnings
from unittest import mock

import pytest
import torch

from expertway._ops import _experts
from support import trainers
from support.reference import TOLERANCE, assert_gradients_match

pytestmark = [pytest.mark.cpu, pytest.mark.slow, pytest.mark.xdist_group("megatron_training")]
OVERLAPPED = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 10_000}
RESHARDABLE = {"distrib_optim_sharding_type": "fully_reshardable"}


def twins(settings, ours_only=None, **options):
    """A stock run and one on Expertway, from the same weights."""
    from support import megatron_models as models

    # With biases as short as these, buckets are padded, and so the weights are copied.
    warnings.filterwarnings("ignore" if settings.get("add_bias_linear") else "error", "Expertway copies")
    stock, ours = models.gpt(models.config(**settings), False), models.gpt(models.config(**settings), True)
    if ours_only:
        # Without Apex and TransformerEngine, Megatron can build no dense layer with these settings.
        for layer in getattr(ours, "module", ours).decoder.layers:
            config = models.config(**settings | ours_only)
            layer.mlp.experts = type(layer.mlp.experts)(
                layer.mlp.num_local_experts, config, pg_collection=layer.pg_collection
            )
    models.copy_parameters(stock, ours)
    return models.Run(stock, **options), models.Run(ours, **options)


def tracks_stock(rank, settings, ours_only, options, bound):
    from support import megatron_models as models

    stock, ours = twins(settings, ours_only, **options)
    with trainers.counted() as calls:
        want = stock.train(range(50))
        assert calls == {"forward": 0, "backward": 0}
        got = ours.train(range(50))
    assert calls == dict.fromkeys(("forward", "backward"), 50 * models.MICROBATCHES * models.LAYERS)
    gap = trainers.largest_gap(got, want)
    print(f"rank {rank.number}: {want[0]:.4f} to {want[-1]:.4f} stock, {got[-1]:.4f} ours, gap {gap:.1e}")
    assert want[-1] < want[0] / 2 and gap < bound


@pytest.mark.parametrize(
    ("settings", "ours_only", "options", "bound"),
    [
        pytest.param({}, None, {}, 1e-4, id="float32"),
        pytest.param({"bf16": True}, {"gradient_accumulation_fusion": True}, OVERLAPPED, 1e-2, id="bfloat16"),
        pytest.param({"bf16": True}, {"fp8": "e4m3", "fp8_recipe": "blockwise"}, {}, 2e-2, id="fp8"),
    ],
)
def test_fifty_steps_track_stock(in_megatron, settings, ours_only, options, bound):
    in_megatron(2, tracks_stock, settings | {"ep": 2, "moe_aux_loss_coeff": 0.01}, ours_only, options, bound)


def casts_once_a_step(rank):
    from expertway.nn import _microbatches
    from support import megatron_models as models

    def run(is_told):
        _, ours = twins({"bf16": True, "ep": 2}, {"fp8": "e4m3", "fp8_recipe": "blockwise"})
        losses = []
        with mock.patch.object(_microbatches, "cast_weight", wraps=_microbatches.cast_weight) as cast_weight:
            for step in range(3):
                # The schedule does this only if the whole model's config has `fp8`, which needs TransformerEngine.
                for layer in ours.model.module.module.decoder.layers if is_told else ():
                    layer.mlp.experts.set_is_first_microbatch()
                losses += ours.train([step])
        return losses, cast_weight.call_count

    (got, casts), (want, none) = run(True), run(False)
    assert got == want and (casts, none) == (3 * 2 * models.LAYERS, 0)


def test_fp8_weights_are_kept_only_for_a_loop_that_marks_its_steps(in_megatron):
    in_megatron(2, casts_once_a_step)


def same_gradients(rank, settings, fused, options):
    from support import megatron_models as models

    stock, ours = twins(settings, {"gradient_accumulation_fusion": fused}, **options)
    # The second pass shows that nothing is left of the first. A step between them would leave the weights unequal.
    with mock.patch.object(_experts, "backward_adding", wraps=_experts.backward_adding) as adding:
        for run in stock, ours:
            run.backward(0)
            run.backward(1)
    totals = [total for call in adding.mock_calls for total in call.args[:2]]
    # Padded buckets space the gradients unevenly, so that no wgrad can add to them.
    assert adding.called == fused and (settings.get("add_bias_linear") or all(total is not None for total in totals))
    want, got = (models.by_stock_name(run.model) for run in (stock, ours))
    assert all(each.grad is None and each.main_grad.dtype == torch.float32 for each in got.values())
    # The distributed optimiser leaves each part of a gradient on one replica. Then the norms and the losses must tell.
    if settings["ep"] == 2 or not options.get("distributed", True):
        for name in (name for name in want if "local_experts" in name):
            ours_sum, stock_sum = (torch.atleast_2d(each[name].main_grad) for each in (got, want))
            assert stock_sum.any()
            assert_gradients_match({"down": ours_sum}, {"down": stock_sum.double()}, TOLERANCE[torch.float32])
    for run in stock, ours:
        run.optimizer.step()
    assert ours.train([2, 3]) == pytest.approx(stock.train([2, 3]), rel=1e-5)
    assert ours.norms == pytest.approx(stock.norms, rel=1e-5)


@pytest.mark.parametrize("fused", [False, True], ids=["by hook", "fused"])
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        pytest.param({"ep": 2}, {"distributed": False}, id="ddp"),
        pytest.param({"ep": 1}, {"distributed": False}, id="ddp, replicas"),
        pytest.param({"ep": 2, "add_bias_linear": True}, OVERLAPPED, id="overlapped, biases"),
        pytest.param({"ep": 1}, OVERLAPPED, id="overlapped, replicas"),
        pytest.param({"ep": 1, "etp": 2}, {"distributed": False}, id="tensor parallel"),
        pytest.param(
            {"ep": 2, "recompute_granularity": "selective", "recompute_modules": ["moe"]}, {}, id="recomputed"
        ),
    ],
)
def test_main_grad_is_stocks(in_megatron, settings, fused, options):
    in_megatron(2, same_gradients, settings, fused, options)


def resumes(rank, saved_by_us, saving, loading, metadata, folder):
    from support import megatron_models as models

    # Stock's biases work only with expert parallelism.
    common = {"add_bias_linear": saving == loading == {"ep": 2}}
    first = models.Run(models.gpt(models.config(**common, **saving), saved_by_us))
    first.train(range(3))
    first.save(folder, metadata)
    want = first.train(range(3, 8))
    second = models.Run(models.gpt(models.config(**common, **loading), not saved_by_us, number=1))
    # Without TransformerEngine or Apex, Megatron's optimiser can describe its state only after a step.
    second.train([9])
    second.load(folder, metadata)
    assert second.train(range(3, 8)) == pytest.approx(want, rel=1e-5)
    assert second.norms[1:] == pytest.approx(first.norms[3:], rel=1e-4)


@pytest.mark.parametrize("saved_by_us", [False, True], ids=["from stock", "to stock"])
@pytest.mark.parametrize(
    ("saving", "loading", "metadata"),
    [
        pytest.param({"ep": 2}, {"ep": 2}, RESHARDABLE, id="same layout"),
        pytest.param({"ep": 2}, {"etp": 2}, RESHARDABLE | {"singleton_local_shards": True}, id="a key for each expert"),
        pytest.param({"ep": 1}, {"ep": 1}, RESHARDABLE, id="replicas"),
        pytest.param({"etp": 2}, {"ep": 2}, RESHARDABLE, id="from tensor parallel"),
    ],
)
def test_a_checkpoint_resumes_on_the_other_side(in_megatron, saved_by_us, saving, loading, metadata, tmp_path):
    in_megatron(2, resumes, saved_by_us, saving, loading, metadata, tmp_path / "checkpoint")
