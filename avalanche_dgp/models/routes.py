"""Picks the route of the nearest class mean, and tells which routes an attack can reach."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_dgp.core.moments import float64_device
from avalanche_dgp.models.task_routing import by_task, padded
from avalanche_dgp.runtime.patching import patched

# Any mean that stays ahead of another rules it out, and the nearest few do nearly all of that.
_RIVALS = 3


class Routes(nn.Module):
    """A route is the number of a set of per-task parts. `among` limits the choice to some routes.

    Attributes:
        means, routes: the mean input of each class of each experience, and its route.
        trained_route: the route of the present experience, or of the last one.
    """

    means: Tensor
    routes: Tensor
    adds_buffers_per_task = True  # so a projection must not hold them as it does statistics
    pinned_route: int | None = None
    trained_route: int | None = None

    def __init__(self) -> None:
        super().__init__()
        self.n_routes = 0
        self.register_buffer("means", torch.zeros(0, 0))
        self.register_buffer("routes", torch.zeros(0, dtype=torch.long))

    def pinned(self, route: int | None) -> AbstractContextManager[None]:
        """Within it every input takes this route."""
        return patched(self, "pinned_route", route)

    def add_route(self, means: Tensor, route: int | None = None) -> None:
        route, means = self.n_routes if route is None else route, means.flatten(1).to(self.means)
        self.means = torch.cat([self.means, means]) if len(self.means) else means
        self.routes = torch.cat([self.routes, self.routes.new_full([len(means)], route)])
        self.n_routes = max(self.n_routes, route + 1)

    def route(self, x: Tensor, among: Sequence[int] | None = None) -> Tensor:
        return self.routes[self._scores(x, among).argmax(1).to(self.routes.device)]

    def dispatch(
        self, x: Tensor, call: Callable[[Tensor, int], Tensor], among: Sequence[int]
    ) -> Tensor:
        """Each sample's `call(x, route)`, on its own route."""
        among = [route for route in among if route == self.pinned_route] or among
        if len(among) == 1:
            return call(x, among[0])
        routes = self.route(x, among)
        if torch.compiler.is_exporting():  # whose graph cannot depend on the data
            every = torch.stack(padded([call(x, route) for route in range(self.n_routes)]))
            return every[routes, torch.arange(x.shape[0], device=x.device)]
        return by_task(call, x, routes)

    @torch.no_grad()
    def reachable(
        self, low: Tensor, high: Tensor, norm: str, among: Sequence[int] | None = None
    ) -> Tensor:
        """`[n, routes]`: False where no input of the ball from `low` to `high` takes the route.

        Scores are linear, so the least margin of mean s over mean r is the margin at the centre
        less the dual norm of (w_s − w_r) · radius.
        """
        means, low, high = map(_exact_rows, (self.means, low, high))
        scores, radius = self._scores((low + high) / 2, among), (high - low).abs() / 2
        rivals, is_open = scores.topk(min(_RIVALS, len(means))).indices, scores.isfinite()
        for rival in rivals.unique():
            own, gaps = (rivals == rival).any(1), means[rival] - means
            if norm == "l1":
                slack = torch.stack([(radius[own] * gap.abs()).amax(1) for gap in gaps], 1)
            else:
                dual = 1 if norm == "linf" else 2
                slack = (radius[own] ** dual @ gaps.abs().T ** dual) ** (1 / dual)
            is_open[own] &= scores[own][:, rival, None] - scores[own] <= slack
        routes = self.routes.to(is_open.device)
        return torch.stack([is_open[:, routes == r].any(1) for r in range(self.n_routes)], 1)

    def _scores(self, x: Tensor, among: Sequence[int] | None) -> Tensor:
        """In float64 whatever the model's precision, or a certified route could flip."""
        means = _exact_rows(self.means)
        scores = _exact_rows(x) @ means.T - means.square().sum(1) / 2
        if among is None:
            return scores
        is_allowed = (self.routes[:, None] == self.routes.new_tensor(among)).any(1)
        return scores.where(is_allowed.to(scores.device), -torch.inf)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for name in ("means", "routes"):
            if (stored := state_dict.get(prefix + name)) is not None:
                setattr(self, name, stored.to(getattr(self, name), copy=True))
        self.n_routes = max(self.routes.tolist(), default=-1) + 1
        super()._load_from_state_dict(state_dict, prefix, *args)


def _exact_rows(x: Tensor) -> Tensor:
    return x.detach().flatten(1).to(float64_device(x.device)).double()


@contextmanager
def on_trained_routes(model: nn.Module) -> Iterator[None]:
    """Within it, inputs take the route of the experience that is being trained."""
    with ExitStack() as pins:
        for module in model.modules():
            if isinstance(module, Routes):
                pins.enter_context(module.pinned(module.trained_route))
        yield
