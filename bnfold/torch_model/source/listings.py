"""Weights that code takes from `state_dict()` or `parameters()`, and so past any seal.

Saving, counting or optimizing them stays right after a fold. Using one as a layer does not.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

# Each is a pattern for the names of functions, methods or attributes.
LISTS = r"state_dict|(named_|_)?parameters|get_parameter"
MULTIPLIES = (
    r"conv(_transpose)?\dd|_conv_forward|(bi)?linear|matmul|(b?add)?b?m[mv]|(tensor)?dot|inner"
    r"|einsum|embedding|cdist|cosine_similarity|functional_call"
)
STORES = r"append|extend|insert|setdefault|update"
# These take only the type and the device of their argument, or of the tensor that they belong to.
IMITATES_ARGUMENT = r"\w+_like|to|type_as"
IMITATES_OWNER = r"new(_\w+)?|get_device|is_\w+"


@dataclass(frozen=True)
class Listed:
    """A weight within a module, or what is computed from it."""

    module: nn.Module
    # None for any of them.
    name: str | None = None

    def at(self, keys: list[str]) -> Listed:
        """A literal key that names one weight narrows it down."""
        names = (name for name, _ in self.module.named_parameters())
        is_named = len(keys) == 1 and keys != ["*"] and keys[0] in names
        return Listed(self.module, keys[0]) if is_named else self

    def owners(self) -> Iterable[nn.Module]:
        if self.name is None:
            return self.module.modules()
        return [self.module.get_submodule(self.name.rpartition(".")[0])]
