"""The part of `Ops` that reaches other ranks, for any back end whose activations are torch tensors."""

from torch import Tensor

from relight.backends.torch.collectives import Collectives


class CollectiveOps:
    _link: Collectives | None

    @property
    def _ranks(self) -> Collectives:
        assert self._link, "only a model that is split has any use for other ranks"
        return self._link

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._ranks.all_reduce(x)

    def gather(self, x: Tensor, widths: tuple[int, ...]) -> Tensor:
        return self._ranks.gather(x, widths)

    def send(self, x: Tensor, added: Tensor) -> None:
        self._ranks.send(x + added)
