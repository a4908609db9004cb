"""Pickles of folded models name this module, so what is here must stay here."""

from torch import Tensor, nn


class Copy(nn.Identity):
    """Replaces a BN whose result is changed in place while its input is still needed."""

    def forward(self, input: Tensor) -> Tensor:
        return input.clone()
