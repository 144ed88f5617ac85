"""The gradients of dispatch and combine. Each is the other exchange, along the same route.

An exchange runs outside autograd, and its results are tied to its inputs once they have been received. Ranks compare
the labels of their dispatches, so that they cannot differ unnoticed on which backward passes to run.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._native import Error
from .._ops._autograd import refuse_second_order
from .._runtime import _tensors
from ._exchange import Combine, Dispatch
from ._member import Member
from ._options import SendOptions
from ._route import Received, Route

# A label's low bits say what needs a gradient. Above them, a backward pass names its call among those along the route.
_ROWS, _WEIGHTS, _EXPERTS, _CALL = 1, 2, 4, 8
_CALLS_TOLD_APART = 2**12


def label_of(rows: bool, weights: bool, experts: bool = False) -> int:
    """That of a dispatch for which these need gradients."""
    return _ROWS * rows | _WEIGHTS * weights | _EXPERTS * experts


def send_dispatch(group: Member, call: Dispatch, layer: SendOptions | None = None) -> Callable[[], Received]:
    """`call.send`, with gradients. A `layer` that takes the rows may need some of its own."""
    x, topk_weights = _wanted(call.x), _wanted(call.topk_weights)
    if _wanted(call.scales) is not None or (x is not None and (call.cast is True or x.element_size() == 1)):
        with group._refusing():
            name = "x" if x is not None else "scales"
            raise Error(f"`{name}` requires a gradient, but FP8 rows have none; send 16-bit rows, or detach it")
    needs = x is not None, topk_weights is not None
    label = label_of(*needs)
    if layer:
        receive = call.send(group, layer._replace(label=label_of(*needs, torch.is_grad_enabled())))
    else:
        receive = call.send(group, SendOptions(label=label) if label else None)
    number = _number(call.route)
    if not label:
        return receive

    @_recording
    def receive_and_tie() -> Received:
        received = receive()
        rows, weights = _Dispatched.apply(group, received, number, x, topk_weights)
        return dataclasses.replace(received, x=rows, topk_weights=weights)

    return receive_and_tie


def send_combine(group: Member, call: Combine) -> Callable[[], Tensor]:
    """`call.send`, with gradients."""
    inputs = call.rows, call.row_weights, call.topk_weights, *call.biases
    needed = any(_wanted(tensor) is not None for tensor in (*inputs, call.out))
    if needed and call.out is not None:
        with group._refusing():
            raise Error("`out` is given, but an argument requires a gradient; call under torch.no_grad()")
    receive = call.send(group)
    number = _number(call.route)
    if not needed:
        return receive
    return _recording(lambda: _Combined.apply(group, call.route, number, [receive()], *inputs))


def of_dispatch(
    group: Member, route: Route, rows: int, grads: Tensor | None, weight_grads: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `x` and `topk_weights`, from those of the `rows` that arrived. None means not needed."""
    return _send_back(group, route, _no_rows(group, rows) if grads is None else grads, weight_grads)


def of_only_combine(group: Member, route: Route, grad: Tensor, defers_rows: bool) -> Tensor:
    """The gradient of the rows of an unweighted combine by token, which is the only call along its route."""
    return group._exchange(Dispatch(grad, route=route).send, SendOptions(label=_CALL, defers_rows=defers_rows)).x


class _Dispatched(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, group: Member, received: Received, number: int, x: Tensor | None, topk_weights: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        ctx.group, ctx.route, ctx.number = group, received.route, number
        ctx.shape, ctx.dtype = received.x.shape, received.x.dtype
        ctx.weights_shape = (
            None if topk_weights is None or received.topk_weights is None else received.topk_weights.shape
        )
        ctx.set_materialize_grads(False)
        pairs = (x, received.x), (topk_weights, received.topk_weights)
        ctx.mark_non_differentiable(*(result for given, result in pairs if given is None and result is not None))
        return received.x, received.topk_weights

    @staticmethod
    def backward(ctx: Any, grads: Tensor | None, weight_grads: Tensor | None) -> Any:
        group, route, (*_, needs_x, needs_weights) = ctx.group, ctx.route, ctx.needs_input_grad
        leave_on_failure(group)
        refuse_second_order("dispatch")
        # What this rank has not used still has to be sent, since the others may have used theirs.
        if needs_x and grads is None:
            grads = torch.zeros(ctx.shape, dtype=ctx.dtype, device=group.device)
        if needs_weights and weight_grads is None:
            weight_grads = torch.zeros(ctx.weights_shape, dtype=torch.float32, device=group.device)
        if ctx.number:
            # A combine has no label, and its route alone names only the dispatch that made it.
            _send_along(group, route, _no_rows(group, route._tokens), None, ctx.number)
        sent = grads if needs_x else None, weight_grads if needs_weights else None
        sums, slots = of_dispatch(group, route, ctx.shape[0], *sent)
        return None, None, None, sums if needs_x else None, slots


class _Combined(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        group: Member,
        route: Route,
        number: int,
        result: list[Tensor],
        rows: Tensor,
        row_weights: Tensor | None,
        topk_weights: Tensor | None,
        *biases: Tensor | None,
    ) -> Tensor:
        ctx.group, ctx.route, ctx.number = group, route, number
        ctx.save_for_backward(rows if any(ctx.needs_input_grad[5:7]) else None, row_weights, topk_weights)
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        group, route = ctx.group, ctx.route
        needs_rows, needs_row_weights, needs_topk_weights, *needs_biases = ctx.needs_input_grad[4:]
        leave_on_failure(group)
        refuse_second_order("combine")
        rows, row_weights, topk_weights = ctx.saved_tensors
        sent = topk_weights
        if sent is None and route._by_expert:
            # These arrive as 0 in padding and unused rows, where the caller's rows and weights may hold anything.
            sent = grad.new_ones((route._tokens, route._top_k), dtype=torch.float32)
        received = _send_along(group, route, grad, sent, ctx.number | _WEIGHTS * needs_topk_weights)
        grads, weights = received.x, received.topk_weights
        row_weight_grads = topk_weight_grads = None

        if weights is not None and rows is not None:
            dots = grads.to(torch.float32, copy=True).mul_(rows).sum(dim=1)
            if needs_row_weights:
                row_weight_grads = _scaled(weights, dots)
            if needs_topk_weights:
                dots = dots if row_weights is None else dots * row_weights
                topk_weight_grads = _send_back(group, route, _no_rows(group, len(dots)), dots)[1]
        if weights is not None and needs_rows and (row_weights is not None or topk_weights is not None):
            grads.mul_((weights if row_weights is None else _scaled(weights, row_weights))[:, None])
        bias_grads = (grad if needed else None for needed in needs_biases)
        return None, None, None, None, grads if needs_rows else None, row_weight_grads, topk_weight_grads, *bias_grads


def _wanted(value: object) -> Tensor | None:
    """`value`, if it is a tensor that needs a gradient."""
    return value if torch.is_grad_enabled() and isinstance(value, Tensor) and value.requires_grad else None


def _recording(receive: Callable[[], Any]) -> Callable[[], Any]:
    """The mode of the send phase holds for the receive phase, which any later call may run."""

    def recorded() -> Any:
        with torch.inference_mode(False), torch.enable_grad():
            return receive()

    return recorded


def _number(route: Route | None) -> int:
    """Counts a call, and gives the label of its backward pass, or 0 if the call makes its route."""
    if route is None:
        return 0
    route._times_followed += 1
    return _CALL * (1 + (route._times_followed - 1) % _CALLS_TOLD_APART)


def _scaled(weights: Tensor, values: Tensor) -> Tensor:
    return torch.where(weights == 0, 0.0, weights * values)


def _no_rows(group: Member, count: int) -> Tensor:
    """The narrowest rows that an exchange takes, for one that is made for something else."""
    return torch.zeros(count, 8, dtype=torch.bfloat16, device=group.device)


def _send_along(group: Member, route: Route, x: Tensor, topk_weights: Tensor | None, label: int) -> Received:
    return group._exchange(Dispatch(x, None, topk_weights, route).send, SendOptions(label=label))


def _send_back(group: Member, route: Route, rows: Tensor, values: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Each token's sum of `rows`, and each slot's own among `values`, or 0 if it is unused."""
    carried = None
    if values is not None:
        carried = values, _tensors.new_empty(values, (route._tokens, route._top_k))
    return group._exchange(Combine(rows, route).send, carried), carried[1] if carried else None


def leave_on_failure(group: Member) -> None:
    """Tells the other ranks if the backward pass under way fails, in whichever operation.

    Autograd has no hook for that, but then it drops its callbacks without calling them.
    """

    def finished() -> None:
        alarm.detach()

    alarm = weakref.finalize(finished, group._native.refuse, "its backward pass has failed")
    torch.autograd.Variable._execution_engine.queue_callback(finished)
