"""The named parameters, in the coordinates in which they are fitted."""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Float, Int64
from torch import Tensor, nn

from haltode.models.equations.specification import Parameter

Coordinates = Float[Tensor, "*batch parameters"]

_LARGEST = 200.0  # A wild trial step must not overflow.
_LEAST_SPREAD, _FIRST_SPREAD = 1e-3, 0.5
_MAD_TO_DEVIATION = 1.4826  # for a normal distribution


class NamedParameters(nn.Module):
    """A value is `unit · sinh(coordinate)`.

    That is a logarithm for values near the start, so a step changes rates of any size by like
    factors. Under the `unit` it is linear, so a value can reach zero, or change its sign.

    Attributes:
        typical: The coordinates that all series share; or else those of the typical series.
        own: Those of each training series, for the parameters at `own_places`.
        spreads: The standard deviations of those between series.
    """

    units: Tensor
    low: Tensor
    high: Tensor
    spreads: Tensor

    def __init__(self, listed: Sequence[Parameter], series: int) -> None:
        super().__init__()
        self.listed, self.names = listed, [x.name for x in listed]
        self.own_places = self.places("independent", "population")
        self.register_buffer("units", _tensor([_unit(x) for x in listed]))
        self.register_buffer("low", self.coordinates_of([x.low for x in listed]), persistent=False)
        self.register_buffer(
            "high", self.coordinates_of([x.high for x in listed]), persistent=False
        )
        self.typical = nn.Parameter(self.coordinates_of([x.start for x in listed]))
        self.own = nn.Parameter(self.typical.detach()[self.own_places].repeat(series, 1))
        self.register_buffer("spreads", _tensor([_FIRST_SPREAD] * len(self.own_places)))

    def places(self, *scopes: str) -> list[int]:
        return [i for i, x in enumerate(self.listed) if x.scope in scopes]

    def coordinates_of(self, values: Sequence[float]) -> Coordinates:
        return (self.units.new_tensor(values) / self.units).asinh()

    def values(self, coordinates: Coordinates) -> Tensor:
        return self.units * coordinates.clamp(-_LARGEST, _LARGEST).sinh()

    def slopes(self, coordinates: Coordinates) -> Tensor:
        """The derivative of each value in its coordinate."""
        return self.units * coordinates.clamp(-_LARGEST, _LARGEST).cosh()

    def of_series(self, series: Int64[Tensor, " batch"] | None = None) -> Coordinates:
        """Those of some training series, or of all. The index −1 is the typical series."""
        own: Tensor = self.own
        if series is not None:
            own = torch.cat([own, self.typical[None, self.own_places]])[series]
        coordinates = self.typical.repeat(len(own), 1)
        coordinates[:, self.own_places] = own
        return coordinates

    @torch.no_grad()
    def start_at(self, coordinates: Coordinates) -> None:
        """Give every series the same ones."""
        self.typical.copy_(coordinates.clamp(self.low, self.high))
        self.own.copy_(self.typical[self.own_places])

    @torch.no_grad()
    def settle(self) -> None:
        """Keep to the bounds, and describe independent parameters by their median and spread."""
        self.typical.clamp_(self.low, self.high)
        self.own.clamp_(self.low[self.own_places], self.high[self.own_places])
        for place in self.places("independent"):
            own = self.own[:, column := self.own_places.index(place)]
            self.typical[place] = median = own.sinh().quantile(0.5).asinh()
            if len(own) > 1:
                self.spreads[column] = _MAD_TO_DEVIATION * (own - median).abs().quantile(0.5)
        self.spreads.clamp_(min=_LEAST_SPREAD)


def _unit(parameter: Parameter) -> float:
    if parameter.scope == "population":  # It is log-normal, so its coordinate must be a logarithm.
        return 1e-12 * parameter.start
    width = parameter.high - parameter.low
    return 0.05 * (abs(parameter.start) or (width if width < math.inf else 1.0))


def _tensor(numbers: Sequence[float]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float64)
