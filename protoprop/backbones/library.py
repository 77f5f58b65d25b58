"""A library's network, which is only ever run by its own forward pass.

No library can start that pass in the middle. So the tuned part is run by passing one blank image
through a view of the network, in which the frozen blocks answer with their cached output.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from protoprop.backbones.base import Backbone, BlockOutput
from protoprop.settings import Settings
from protoprop.support.errors import InputError


class _Reached(Exception):
    """Ends a forward pass at the cut."""


class LibraryBackbone(Backbone):
    """staged: whether its blocks are the stages that `freeze` can name."""

    staged = False

    def __init__(
        self, network: Any, blocks: list[nn.Module], channels: int, settings: Settings
    ) -> None:
        super().__init__(settings, blocks, channels)
        self.network, self.frozen = network, [network] if self.is_frozen else []
        self._resumes = False
        self._further: dict[int, list[Any]] = {}  # what a block returns besides, if a tuple

    def _outputs(self, network: Any, images: Tensor, hidden: list[Tensor]) -> list[BlockOutput]:
        """Runs `network`. That fills `hidden` with its last `depth` blocks' output, if several."""
        raise NotImplementedError

    def library_name(self, key: str) -> str:
        """What the network calls the tensor that a file calls `key`."""
        return key

    @property
    def has_fixed_part(self) -> bool:
        return self.is_frozen or self._resumes

    def measure(self, image_size: int) -> None:
        name = self.settings.backbone
        if self.settings.freeze not in ("none", "all") and not self.staged:
            raise InputError(
                f"freeze: {name} has no numbered stages. Use none, all or tuned_blocks."
            )
        if self.settings.tunes_part and not (self.blocks or self.is_frozen):
            raise InputError(
                f"backbone: {name} has no list of blocks. "
                "Remove tuned_blocks and adapter, and set freeze to none or all."
            )
        self._blank = 1, self.channels, image_size, image_size
        if self.cut and not self.is_frozen:
            self.eval()._divide()
        super().measure(image_size)

    @torch.no_grad()
    def _divide(self) -> None:
        """Freezes what runs before the cut, and lets it be cached if that changes no feature."""
        image = torch.randn(self._blank, generator=torch.Generator().manual_seed(0))
        ran: dict[nn.Module, Any] = {}

        def note(module: nn.Module, _view: nn.Module, _inputs: Any, result: Any) -> None:
            ran[module] = result

        hooks = [
            module.register_forward_hook(partial(note, module))
            for module in {*self.network.children(), *self.blocks}
        ]
        expected = self._finish([image])
        for hook in hooks:
            hook.remove()
        self.frozen = list(ran)[: list(ran).index(self.blocks[self.cut])]
        for parameter in self.network.parameters(recurse=False):  # class token, positions
            parameter.requires_grad_(False)
        for index, block in enumerate(self.blocks):
            if isinstance(ran.get(block), tuple):
                self._further[index] = [None if torch.is_tensor(v) else v for v in ran[block][1:]]
        self._resumes = True
        try:
            # Two images, as a network may take its batch size from the blank one.
            pair = self._finish([torch.cat([fixed, fixed]) for fixed in self._start(image)])
            found = [output.map[1:] for output in pair]
            torch.testing.assert_close(found, [e.map for e in expected], atol=1e-3, rtol=1e-3)
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError):
            self._resumes = False

    def _start(self, images: Tensor) -> list[Tensor]:
        if not self._resumes:
            return [images]
        hidden: list[Tensor] = []
        with suppress(_Reached):
            self._outputs(self._tapped(hidden, [], stop=self.cut), images, hidden)
        return hidden[-self.kept_at_cut :]

    def _finish(self, fixed: list[Tensor]) -> list[BlockOutput]:
        hidden: list[Tensor] = []
        if self._resumes:
            # NaN, so that any trace of it in the features fails the test in `_divide`.
            blank = self.mean.new_full(self._blank, torch.nan)
            return self._outputs(self._tapped(hidden, fixed), blank, hidden)
        network = self._tapped(hidden, []) if self.depth > 1 else self.network
        return self._outputs(network, fixed[0], hidden)

    def _tapped(self, hidden: list[Tensor], cached: list[Tensor], stop: int = 0) -> nn.Module:
        """The network with blocks that fill `hidden`, of which only the first `stop` run.

        cached: the last frozen blocks' outputs, if those are to stand in for the frozen blocks.
        """

        def run(index: int, *arguments: Any, **options: Any) -> Any:
            if cached and index < self.cut:
                output = cached[max(0, index - self.cut + len(cached))]
                result = (output, *self._further[index]) if index in self._further else output
            else:
                result = self.blocks[index](*arguments, **options)
            hidden[:] = [*hidden, result[0] if isinstance(result, tuple) else result][-self.depth :]
            if index + 1 == stop:
                raise _Reached
            return result

        return _view(self.network, {block: partial(run, i) for i, block in enumerate(self.blocks)})


@torch.compiler.disable
def _view(module: nn.Module, forwards: dict[nn.Module, Callable[..., Any]]) -> nn.Module:
    """Shares every tensor with `module`, which stays as it is for other threads."""
    view = copy.copy(module)
    if module in forwards:
        view.forward = forwards[module]
    else:
        children = module._modules.items()
        view._modules = {k: v if v is None else _view(v, forwards) for k, v in children}
    return view


def patches_as_map(tokens: Tensor, grid_size: int) -> Tensor:
    """(batch, tokens, channels), of which the last side² are the patches, row by row."""
    return (
        tokens[:, -grid_size * grid_size :].unflatten(1, (grid_size, grid_size)).permute(0, 3, 1, 2)
    )
