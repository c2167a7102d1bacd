"""Adds up the products of a micro-batch, and leaves out those that a backward pass repeats.

Compiled code and hand-written backward functions do not mark what they recompute. It shows all the
same: a gradient multiplies by the transposed weight, and a recomputation by the weight as it was.
"""

from collections import Counter, defaultdict
from typing import Literal

from stepmeter.mfu.description import TOLERANCE
from stepmeter.mfu.operators import Product, UnknownFlops

Stage = Literal["forward", "backward", "opaque backward"]


class Products:
    def __init__(self) -> None:
        self._seen: dict[Stage, Counter[Product]] = defaultdict(Counter)

    def add(self, stage: Stage, product: Product) -> None:
        self._seen[stage][product] += 1

    def by_part(self) -> dict[str, float]:
        """FLOPs. Raises `UnknownFlops` if too many of them may or may not be recomputed."""
        forward = self._seen["forward"]
        if not forward and any(self._seen.values()):
            raise UnknownFlops("the forward pass ran in another thread")
        gradients, repeated = self._split_opaque()
        parts: dict[str, float] = defaultdict(float)
        for product, times in (forward + self._seen["backward"] + gradients).items():
            parts[product.part] += product.flops * times
        # Batched products look alike in both passes. One has two gradients, and one repeat at most.
        batched = _flops(gradients, "batched")
        most = min(batched, 2 * _flops(forward, "batched"))
        if most < batched:
            parts["matmul"] -= batched - most
        doubt = most - batched * 2 / 3 + _flops(gradients & forward, "layer")
        if repeated and doubt > TOLERANCE * sum(parts.values()):
            raise UnknownFlops("the backward pass does not show how much of it is recomputation")
        return dict(parts)

    def forward_flops(self) -> float:
        return sum(each.flops * times for each, times in self._seen["forward"].items())

    def of_layers(self) -> tuple[float, float]:
        """The FLOPs of products with weight matrices: in the forward pass, and in all."""
        forward = self._seen["forward"]
        backward = self._seen["backward"] + self._split_opaque()[0]
        return _flops(forward, "layer"), _flops(forward + backward, "layer")

    def _split_opaque(self) -> tuple[Counter[Product], Counter[Product]]:
        """What may be gradients, and what surely repeats the forward pass."""
        forward, opaque = self._seen["forward"], self._seen["opaque backward"]
        transposed = {product.layer.transposed() for product in forward if product.layer}
        repeated = Counter(
            {
                product: times
                for product, times in (opaque & forward).items()
                if product.kind != "batched" and product.layer not in transposed
            }
        )
        return opaque - repeated, repeated


def _flops(products: Counter[Product], kind: str) -> float:
    return sum(each.flops * times for each, times in products.items() if each.kind == kind)
