"""torchtitan's Qwen3-MoE on two ranks, in its own engine: FSDP, recomputation, the optimiser and checkpoints."""

import pytest
import torch

from support import trainers

pytestmark = [pytest.mark.cpu, pytest.mark.slow, pytest.mark.xdist_group("torchtitan_training")]


def tracks_stock(rank, ep, folder):
    from support import torchtitan_models as models

    with trainers.counted() as calls:
        want = models.Run(False, folder, ep).train(50)
        assert calls == {"forward": 0, "backward": 0}
        got = models.Run(True, folder, ep).train(50)
    # By default, torchtitan recomputes the experts.
    passes = 50 * models.MICROBATCHES * models.LAYERS
    assert calls == {"forward": 2 * passes, "backward": passes}
    gap = trainers.largest_gap(got, want)
    print(f"rank {rank.number}: {want[0]:.4f} to {want[-1]:.4f} stock, {got[-1]:.4f} ours, gap {gap:.1e}")
    assert want[-1] < want[0] / 2 and gap < 1e-2


@pytest.mark.parametrize("ep", [2, 1])
def test_fifty_steps_track_stock(in_torchtitan, ep, tmp_path):
    in_torchtitan(2, tracks_stock, ep, tmp_path)


def same_gradients(rank, ep, folder):
    from torchtitan.distributed.activation_remat import ActivationRematConfig

    from support import torchtitan_models as models

    def gradients(ours, **options):
        run = models.Run(ours, folder, ep, **options)
        with trainers.counted() as calls:
            run.backward()
        named = run.engine.model_parts[0].named_parameters()
        return {name: p.grad.full_tensor() for name, p in named}, calls["forward"] / models.MICROBATCHES / models.LAYERS

    (want, _), (got, passes) = gradients(False, activation_remat=None), gradients(True, activation_remat=None)
    assert not torch.equal(*want["layers.0.feed_forward.routed_experts.w2.weight"].norm(dim=(1, 2)).chunk(2))
    assert passes == 1 and got.keys() == want.keys()
    # The first layer's router has the same input on both sides, so no near-tie can send a token elsewhere.
    for name in (name for name in want if name.startswith("layers.0.feed_forward")):
        assert (got[name] - want[name]).norm() < 2**-5 * want[name].norm(), name
    for policy, expected in (
        ({}, 2),
        ({"activation_remat": ActivationRematConfig(save_regions=["*"])}, 1),
        ({"activation_remat": ActivationRematConfig(save_regions=["*routed_experts.w13.*"])}, 1),
        ({"activation_remat": ActivationRematConfig(save_regions=[])}, 2),
    ):
        again, passes = gradients(True, **policy)
        assert passes == expected and all(torch.equal(again[name], got[name]) for name in got), policy


@pytest.mark.parametrize("ep", [2, 1])
def test_gradients_are_stocks_under_any_recomputation(in_torchtitan, ep, tmp_path):
    in_torchtitan(2, same_gradients, ep, tmp_path)


def resumes(rank, saved_by_us, ep, folder):
    from support import torchtitan_models as models

    first = models.Run(saved_by_us, folder)
    first.train(5)
    assert first.engine.save_checkpoint()
    saved = {name: weight.clone() for name, weight in first.weights().items()}
    want = first.train(5)
    second = models.Run(not saved_by_us, folder, ep, seed=1)
    assert second.engine.load_checkpoint()
    loaded = second.weights()
    assert loaded.keys() == saved.keys() and all(torch.equal(loaded[name], saved[name]) for name in saved)
    assert trainers.largest_gap(second.train(5), want) < 2e-3


@pytest.mark.parametrize("saved_by_us", [False, True], ids=["from stock", "to stock"])
@pytest.mark.parametrize("ep", [2, 1])
def test_a_checkpoint_resumes_on_the_other_side(in_torchtitan, saved_by_us, ep, tmp_path):
    in_torchtitan(2, resumes, saved_by_us, ep, tmp_path)


def refuses_type_checking(rank, folder):
    from torchtitan.config.configs import DebugConfig

    from support import torchtitan_models as models

    with pytest.raises(ValueError, match=r"`debug\.spmd_typechecking` is True"):
        models.Run(True, folder, debug=DebugConfig(spmd_typechecking=True)).backward()


def test_type_checking_is_refused(in_torchtitan, tmp_path):
    in_torchtitan(2, refuses_type_checking, tmp_path)
