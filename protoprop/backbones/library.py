"""A network from timm or transformers is only ever run by its own forward pass.

Neither library can start that pass in the middle. So the fine-tuned part is run by passing one
blank image through a view of the network, in which the frozen blocks return their cached output.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from protoprop.backbones.base import Backbone, BlockOutput
from protoprop.settings import Settings
from protoprop.support.errors import InputError


class _CutReached(Exception):
    """Raising this ends a forward pass at the cut."""


class LibraryBackbone(Backbone):
    """The base class of the backbones that wrap a network from timm or transformers.

    A subclass implements `_run_network`.

    Args:
        network: The library's network.
        blocks: Its blocks, in the order in which they run. The list is empty if none were found.
        channels: The number of channels of its input, 1 or 3.
        settings: The training's settings.

    Attributes:
        staged: Whether the blocks are the four stages that the setting `freeze` can name.
    """

    staged = False

    def __init__(
        self, network: Any, blocks: list[nn.Module], channels: int, settings: Settings
    ) -> None:
        super().__init__(settings, blocks, channels)
        self.network = network
        self.frozen = [network] if self.is_frozen else []
        self._can_run_from_cut = False
        # For each block that returns a tuple, these are the items after its output.
        self._extra_results: dict[int, list[Any]] = {}

    def _run_network(self, network: Any, images: Tensor, hidden: list[Tensor]) -> list[BlockOutput]:
        """Run the network or a view of it, and return the outputs of its last `depth` blocks.

        If `depth` is above 1, running it fills `hidden` with those blocks' raw outputs.
        """
        raise NotImplementedError

    def network_key(self, key: str) -> str:
        """Translate a tensor's name in a weights file.

        Args:
            key: The name in the file.

        Returns:
            The name in the network's state dict.
        """
        return key

    @property
    @override
    def has_fixed_part(self) -> bool:
        return self.is_frozen or self._can_run_from_cut

    def measure(self, image_size: int) -> None:
        """Split the network at the cut if it is partly frozen, and find the features' shapes.

        Args:
            image_size: The width and height of the input images, in pixels.

        Raises:
            InputError: If the settings name stages or blocks that the network does not have.
        """
        name = self.settings.backbone
        if self.settings.freeze not in ("none", "all") and not self.staged:
            raise InputError(
                f"freeze: {name} has no numbered stages. Use none, all or tuned_blocks."
            )
        if self.settings.tunes_part_of_backbone and not (self.blocks or self.is_frozen):
            raise InputError(
                f"backbone: {name} has no list of blocks. "
                "Remove tuned_blocks and adapter, and set freeze to none or all."
            )
        self._blank_shape = (1, self.channels, image_size, image_size)
        if self.cut and not self.is_frozen:
            self.eval()
            self._split_at_cut()
        super().measure(image_size)

    @torch.no_grad()
    def _split_at_cut(self) -> None:
        """Freeze what runs before the cut, and let it be cached if that changes no feature."""
        image = torch.randn(self._blank_shape, generator=torch.Generator().manual_seed(0))
        results: dict[nn.Module, Any] = {}  # The modules are in the order in which they finish.

        def record(module: nn.Module, _view: nn.Module, _inputs: Any, result: Any) -> None:
            results[module] = result

        hooks = [
            module.register_forward_hook(partial(record, module))
            for module in {*self.network.children(), *self.blocks}
        ]
        whole_pass = self._run_from_cut([image])
        for hook in hooks:
            hook.remove()

        modules = list(results)
        self.frozen = modules[: modules.index(self.blocks[self.cut])]
        # The network's direct parameters, such as its class token and positions, come first too.
        for parameter in self.network.parameters(recurse=False):
            parameter.requires_grad_(False)
        for index, block in enumerate(self.blocks):
            if isinstance(results.get(block), tuple):
                self._extra_results[index] = [
                    None if torch.is_tensor(item) else item for item in results[block][1:]
                ]

        self._can_run_from_cut = True
        try:
            # The check uses two images, as a network may take its batch size from the blank one.
            doubled = [torch.cat([fixed, fixed]) for fixed in self._run_to_cut(image)]
            actual = [output.map[1:] for output in self._run_from_cut(doubled)]
            expected = [output.map for output in whole_pass]
            torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError):
            self._can_run_from_cut = False

    @override
    def _run_to_cut(self, images: Tensor) -> list[Tensor]:
        if not self._can_run_from_cut:
            return [images]  # `_run_from_cut` then runs the whole network.
        hidden: list[Tensor] = []
        with suppress(_CutReached):
            view = self._recording_view(hidden, cached=[], stop_after=self.cut)
            self._run_network(view, images, hidden)
        return hidden[-self.outputs_needed_at_cut :]

    @override
    def _run_from_cut(self, fixed: list[Tensor]) -> list[BlockOutput]:
        hidden: list[Tensor] = []
        if self._can_run_from_cut:
            # It is NaN, so that any trace of it in the features fails the check in `_split_at_cut`.
            blank = self.mean.new_full(self._blank_shape, torch.nan)
            return self._run_network(self._recording_view(hidden, cached=fixed), blank, hidden)
        network = self._recording_view(hidden, cached=[]) if self.depth > 1 else self.network
        return self._run_network(network, fixed[0], hidden)

    def _recording_view(
        self, hidden: list[Tensor], cached: list[Tensor], stop_after: int = 0
    ) -> nn.Module:
        """Return a view of the network whose blocks record their outputs.

        Args:
            hidden: The list in which the outputs of the latest `depth` blocks are kept.
            cached: The last frozen blocks' outputs, which the frozen blocks then return instead of
                running. If it is empty, they run.
            stop_after: The number of blocks after which `_CutReached` is raised, or 0 for never.

        Returns:
            The view, which shares the network's tensors.
        """

        def run_block(index: int, *arguments: Any, **options: Any) -> Any:
            result: Any
            if cached and index < self.cut:
                # The outputs of earlier blocks are not used, so they return the first cached one.
                result = cached[max(0, index - self.cut + len(cached))]
                if index in self._extra_results:
                    result = (result, *self._extra_results[index])
            else:
                result = self.blocks[index](*arguments, **options)
            output = result[0] if isinstance(result, tuple) else result
            hidden[:] = [*hidden, output][-self.depth :]
            if index + 1 == stop_after:
                raise _CutReached
            return result

        return _view_with_forwards(
            self.network,
            {block: partial(run_block, index) for index, block in enumerate(self.blocks)},
        )


@torch.compiler.disable
def _view_with_forwards(
    module: nn.Module, forwards: dict[nn.Module, Callable[..., Any]]
) -> nn.Module:
    """Return a copy of a module in which some submodules have another `forward`.

    The copy shares every tensor with the module, which stays as it is for other threads.
    """
    view = copy.copy(module)
    if module in forwards:
        view.forward = forwards[module]
    else:
        view._modules = {
            name: None if child is None else _view_with_forwards(child, forwards)
            for name, child in module._modules.items()
        }
    return view


def patches_as_map(tokens: Tensor, grid_size: int) -> Tensor:
    """Arrange a transformer's patch tokens as a feature map.

    Args:
        tokens: A tensor, (batch, tokens, channels), whose last `grid_size`² tokens are the
            patches, row by row. Any tokens before them are dropped.
        grid_size: The number of patches in a row.

    Returns:
        The feature map, (batch, channels, grid_size, grid_size).
    """
    patches = tokens[:, -grid_size * grid_size :]
    return patches.unflatten(1, (grid_size, grid_size)).permute(0, 3, 1, 2)
