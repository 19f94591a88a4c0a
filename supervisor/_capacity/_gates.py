"""The gates that model calls pass: one for each endpoint, key and model."""

import collections
import weakref
from collections.abc import Hashable, Iterator, Mapping

import trio

from ...agents import ModelInfo, Provider
from .._policy import RateLimit, for_model
from ._gate import Gate

_IDLE = 256  # How many keep what they have learnt while no run uses them.


class Gates:
    def __init__(self, limits: Mapping[str, RateLimit], nursery: trio.Nursery) -> None:
        self._limits, self._nursery = limits, nursery
        self._by_key = weakref.WeakValueDictionary[Hashable, Gate]()
        self._latest = collections.deque[Gate](maxlen=_IDLE)

    def gate_for(self, provider: Provider, info: ModelInfo) -> Gate:
        key = id(provider) if info.gate_key is None else info.gate_key
        if (gate := self._by_key.get(key)) is None:
            limit = for_model(self._limits, info.name) or RateLimit()
            self._by_key[key] = gate = Gate(provider, info, limit, self._nursery)
            self._latest.append(gate)
        return gate

    def __iter__(self) -> Iterator[Gate]:
        return self._by_key.values()
