"""Expert-parallel training matches one rank's, under PyTorch's wrappers, optimisers and distributed checkpoints."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import expertway as ew
from support import two_layers
from support.problems import F32, Data
from support.ranks import on_ranks, with_collectives
from support.two_layers import TOKENS, H, I, K, assert_close, whole

# Shard(0) gives 3, 3, 1 on three ranks and 2, 2, 2, 1 on four; and 2, 2, 0 and 1, 1, 1, 1.
EXPERTS = (7, 4)
KERNELS = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
FIRST, REST = range(3), range(3, 6)


def adamw(model, kernel="loop"):
    return torch.optim.AdamW(model.parameters(), lr=0.01, **KERNELS[kernel])


def with_fsdp(model, device, mesh=None, **options):
    mesh = mesh or init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model, model):
        ew.fully_shard(module, mesh=mesh, **options)
    return model


WRAPPERS = {"fsdp": with_fsdp, "ddp": lambda model, device: DistributedDataParallel(model)}


@functools.cache
def one_rank(folder, device, **options):
    model = two_layers.model(folder, device, **options)
    return two_layers.train(model, adamw(model), [*FIRST, *REST], device)


def runs(rank, folders):
    """Each model in each wrapper, with the folder of its checkpoint, and the losses and norms of one rank."""
    for experts, folder in folders.items():
        with rank.group(experts, TOKENS, H, experts) as ep:
            for wrapper, wrap in WRAPPERS.items():
                for options in ({}, {"quantize": "int4", "group_size": 32}):
                    model = wrap(two_layers.model(folder, rank.device, ep=ep, **options), rank.device)
                    yield model, folder / f"{wrapper}-{len(options)}", one_rank(folder, rank.device, **options)


def start(rank, folders):
    for model, path, want in runs(rank, folders):
        optimizer = adamw(model, "foreach")
        got = two_layers.train(model, optimizer, FIRST, rank.device, rank.number, rank.count, foreach=True)
        assert_close(got, want[: len(FIRST)], rank.device)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        if path.name.startswith("fsdp"):
            dcp.async_save(state, checkpoint_id=path).result()
        else:
            dcp.save(state, checkpoint_id=path)


def resume(rank, folders):
    for model, path, want in runs(rank, folders):
        for key, entry in model.state_dict().items():
            if not key.endswith("header"):
                entry.zero_()
        optimizer = adamw(model, "fused" if rank.count == 2 else "foreach")
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=path)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        got = two_layers.train(model, optimizer, REST, rank.device, rank.number, rank.count)
        assert_close(got, want[len(FIRST) :], rank.device)


@pytest.mark.slow
def test_training_on_three_ranks_follows_one_and_resumes_on_one_two_and_four(tmp_path, device):
    # In float16, a rounding can send a token to another expert, unless it goes to all.
    folders = {n: two_layers.write(tmp_path / str(n), n, K if device == "cpu" else n) for n in EXPERTS}
    with_collectives(on_ranks, 3, device, start, folders)
    for ranks in (1, 2, 4) if device == "cpu" else (2,):
        with_collectives(on_ranks, ranks, device, resume, folders)


def assert_gradients(model, folder, rank, factor=1, others=1):
    """Those of the routed experts are `factor` times one rank's, and the rest `others` times."""
    alone = two_layers.model(folder, "cpu")
    two_layers.loss(alone, 0, "cpu").backward()
    two_layers.loss(model, 0, "cpu", rank.number, rank.count).backward()
    for got, want in zip(model.parameters(), alone.parameters(), strict=True):
        want = want.grad * (factor if isinstance(got, ew.ExpertTensor) else others)
        assert (whole(got.grad) - want).norm() <= 1e-4 * want.norm()
    model.zero_grad()


def routed(model):
    return {name: weight for name, weight in model.named_parameters() if name.endswith((".gate_up", ".down"))}


def left_out(model, wrapper, mesh=None):
    """As a program has it that divides the experts' gradients itself."""
    if wrapper == "fsdp":
        return fully_shard(
            model, mesh=mesh or init_device_mesh("cpu", (3,)), ignored_params=set(routed(model).values())
        )
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, list(routed(model)))
    return DistributedDataParallel(model)


def by_hand(rank, folder):
    with rank.group(7, TOKENS, H, K) as ep:
        for wrapper in WRAPPERS:
            assert_gradients(left_out(two_layers.model(folder, "cpu", ep=ep), wrapper), folder, rank, factor=rank.count)
            for kernel in KERNELS:
                model = two_layers.model(folder, "cpu", ep=ep)
                for weight in routed(model).values():
                    weight.register_hook(lambda grad: grad / ep.ranks)
                model.double().float()
                # With a name, this is another mesh than the experts'.
                mesh = init_device_mesh("cpu", (3,), mesh_dim_names=("dp",)) if kernel == "fused" else None
                model = left_out(model, wrapper, mesh)
                assert_gradients(model, folder, rank)
                got = two_layers.train(
                    model, adamw(model, kernel), FIRST, "cpu", rank.number, 3, foreach=kernel != "loop"
                )
                assert_close(got, one_rank(folder, "cpu")[: len(FIRST)], "cpu")


def refusals(rank, folder):
    with rank.group(7, TOKENS, H, K) as ep:
        model, mesh = two_layers.model(folder, "cpu", ep=ep), init_device_mesh("cpu", (3,))
        before = [(each, whole(each).clone()) for each in model.parameters()]
        with pytest.raises(ValueError, match=r"call ew\.fully_shard"):
            fully_shard(model, mesh=mesh)
        with pytest.raises(ValueError, match=r"call ew\.fully_shard"):
            FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        pair = dist.new_group([0, 1])
        if rank.number < 2:
            with pytest.raises(
                ValueError, match=r"spread over ranks \[0, 1, 2\], but the wrapper's ranks are \[0, 1\]"
            ):
                DistributedDataParallel(model, process_group=pair)
        model[0].moe.down.register_hook(lambda grad: grad / ep.ranks)
        for wrap in WRAPPERS.values():
            with pytest.raises(ValueError, match=r"moe\.down` has a gradient hook"):
                wrap(model, "cpu")
        for now, (parameter, values) in zip(model.parameters(), before, strict=True):
            assert now is parameter and torch.equal(whole(now), values)


def options_of_the_wrappers(rank, folder):
    with rank.group(7, TOKENS, H, K) as ep:
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=F32)
        mixed, plain = (
            with_fsdp(two_layers.model(folder, "cpu", ep=ep), "cpu", mp_policy=policy),
            two_layers.model(folder, "cpu"),
        )
        two_layers.loss(mixed, 0, "cpu", rank.number, 3).backward()
        two_layers.loss(plain, 0, "cpu").backward()
        got, want = whole(mixed[0].moe.down.grad), plain[0].moe.down.grad
        assert got.dtype == F32 and 0 < (got - want).norm() <= 0.2 * want.norm()

        # Frozen and without values while it is wrapped, as large models start.
        model = with_fsdp(two_layers.model(folder, "cpu", ep=ep).requires_grad_(False).to("meta"), "cpu")
        model.to_empty(device="cpu").requires_grad_()
        options = dcp.state_dict.StateDictOptions(full_state_dict=True)
        dcp.state_dict.set_model_state_dict(model, plain.state_dict(), options=options)
        assert_gradients(model, folder, rank)
        for block in model:
            block.set_gradient_divide_factor(1.0)
            block.set_force_sum_reduction_for_comms(True)
        assert_gradients(model, folder, rank, factor=3, others=3)

        model = DistributedDataParallel(two_layers.model(folder, "cpu", ep=ep), find_unused_parameters=True)
        assert_gradients(model, folder, rank)
        for kernel in KERNELS:
            # Only one rank overflows, and all must skip the step.
            optimizer, scaler = adamw(model, kernel), torch.amp.GradScaler("cpu")
            scaler.scale(two_layers.loss(model, 0, "cpu", rank.number, 3)).backward()
            model.module[0].moe.down.grad.to_local()[0, 0, 0] = torch.inf if rank.number == 2 else 0
            scaler.step(optimizer)
            assert all(map(torch.equal, map(whole, model.parameters()), plain.parameters()))
            optimizer.zero_grad(set_to_none=False)


def other_optimisers(rank, folder):
    """The last rank holds no experts."""
    optimisers = [
        functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, fused=True),
        functools.partial(torch.optim.Adafactor, foreach=False),
        functools.partial(torch.optim.RMSprop, lr=1e-4, eps=1e-3, foreach=True),
    ]
    with rank.group(4, TOKENS, H, K) as ep:
        for number, make in enumerate(optimisers):
            models = two_layers.model(folder, "cpu"), DistributedDataParallel(two_layers.model(folder, "cpu", ep=ep))
            norms, before = [], [each.detach().clone() for each in models[0].parameters()]
            for model, place in zip(models, [(0, 1), (rank.number, 3)], strict=True):
                two_layers.loss(model, 0, "cpu", *place).backward()
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01, torch.inf, foreach=number == 0))
                make(model.parameters()).step()
            assert_close(whole(norms[1]), norms[0], "cpu")
            for want, got, start in zip(*(model.parameters() for model in models), before, strict=True):
                assert (whole(got) - want).norm() <= 1e-3 * (want - start).norm()


def unwrapping_wrappers(rank, folder):
    meshes = init_device_mesh("cpu", (1, 3), mesh_dim_names=("pipeline", "data"))
    with rank.group(7, TOKENS, H, K) as ep:
        for wrap in (replicate, functools.partial(DistributedDataParallel, device_mesh=meshes["data"])):
            model = two_layers.model(folder, "cpu", ep=ep)
            local = model[0].moe.down.to_local()
            before = local.clone()
            with pytest.raises(ValueError, match="would give rank 0's to all"):
                two_layers.loss(wrap(model), 0, "cpu")
            assert torch.equal(local, before)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("check", "experts"),
    [(by_hand, 7), (refusals, 7), (options_of_the_wrappers, 7), (unwrapping_wrappers, 7), (other_optimisers, 4)],
)
def test_programs_that_leave_experts_out_and_wrappers_that_are_refused(pool, tmp_path, check, experts):
    pool(3, "cpu", check, two_layers.write(tmp_path, experts))


def copies(rank, folder):
    meshes = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    with rank.within(meshes.get_group("shard")).group(7, TOKENS, H, K) as ep:
        for wrap in (*WRAPPERS.values(), functools.partial(with_fsdp, mesh=meshes)):
            model = wrap(two_layers.model(folder, "cpu", ep=ep), "cpu")
            assert_gradients(model, folder, rank)
            got = two_layers.train(model, adamw(model, "fused"), FIRST, "cpu", rank.number, 4, foreach=True)
            assert_close(got, one_rank(folder, "cpu")[: len(FIRST)], "cpu")

        # PyTorch's own DTensors, with a copy of each expert: the gradient is the sum over all tokens.
        layer = Data("cpu", F32).layer(T=TOKENS, H=H, I=I, E=7, biases=True)
        tokens = {name: layer.pop(name) for name in ("x", "ids", "topk_weights")}
        sharded = {
            name: distribute_tensor(w, meshes, [Replicate(), Shard(0)]).requires_grad_() for name, w in layer.items()
        }
        ew.experts(**tokens, **{name: w.requires_grad_() for name, w in layer.items()}).sum().backward()
        ew.experts(**{name: t.chunk(4)[rank.number] for name, t in tokens.items()}, **sharded, ep=ep).sum().backward()
        for name, w in layer.items():
            assert_close(whole(sharded[name].grad), w.grad, "cpu")


@pytest.mark.cpu
def test_copies_of_experts_in_two_groups_share_their_gradients(tmp_path):
    on_ranks(4, "cpu", copies, two_layers.write(tmp_path, 7))


class Own(nn.Module):
    """A caller's own module around `ew.experts`."""

    def __init__(self, ep=None, wrap=lambda local: local):
        super().__init__()
        data, own = Data("cpu", F32), slice(ep.local_experts.start, ep.local_experts.stop) if ep else slice(None)
        self.ep, self.router = ep, nn.Parameter(data.weights(4, H))
        # Their owner is never called.
        self.weights = nn.ParameterList(wrap(data.weights(4, *sides)[own]) for sides in ((2 * I, H), (H, I)))

    def forward(self, x):
        return ew.experts(x, *ew.route(ew.linear(x, self.router), K), *self.weights, ep=self.ep)


def own_modules(rank):
    alone, mesh = Own(), init_device_mesh("cpu", (2,))
    two_layers.loss(alone, 0, "cpu").backward()
    for wrap in (DistributedDataParallel, functools.partial(ew.fully_shard, mesh=mesh)):
        with rank.group(4, TOKENS, H, K) as ep:
            model = wrap(Own(ep, ep.shard)).to("cpu")
            two_layers.loss(model, 0, "cpu", rank.number, 2).backward()
            for got, want in zip(model.parameters(), alone.parameters(), strict=True):
                assert_close(whole(got.grad), want.grad, "cpu")
            # Plain tensors do not say that they differ between ranks, so the wrapper has mixed them.
            with pytest.raises(ValueError, match=r"has treated as the same on all ranks.*ep\.shard"):
                two_layers.loss(wrap(Own(ep)), 0, "cpu", rank.number, 2)


@pytest.mark.cpu
def test_a_callers_own_module_is_wrapped_like_a_layer():
    on_ranks(2, "cpu", own_modules)
