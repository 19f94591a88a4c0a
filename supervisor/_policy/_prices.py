"""What models cost: the user's prices, or else those of the `genai-prices` package, if it is installed.

That package takes longer to import than all of creche, and longer to price a reply than creche takes for a
step. So it is asked once for each model, and its answer is kept, in memory and in the user's cache folder.
It is never asked to update itself, so nothing goes to the network.
"""

import contextlib
import datetime
import hashlib
import importlib.util
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from ...agents import ConfigError, Usage
from ._spending import Price, for_model

_QUARTER_HOUR = 900  # Prices that depend on the date or the hour change only at a multiple of this.
_BATCH_SHARE = 0.5  # Of a price of the user's own, which is that of the ordinary route.
_KEYS = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")

_Tiers = list[tuple[int, Price]]
"""Each price, with the input tokens above which it holds. The highest comes first."""


class _Listing(msgspec.Struct):
    """One model's built-in prices. There are none for a model that the package does not know."""

    usual: _Tiers = []
    batch: _Tiers = []
    expires: float | None = None


_listings: dict[str, _Listing] = {}


class Prices:
    def __init__(self, own: Mapping[str, Price]) -> None:
        self._own = own

    def cost(self, model: str, usage: Usage, *, batch: bool = False) -> float | None:
        """The cost of one reply, or `None` if the model has no price. `batch` is for a vendor's Batch API."""
        if self._own and (price := for_model(self._own, model)):
            return price.cost(usage) * (_BATCH_SHARE if batch else 1)
        listing = _listing(model)
        for above, price in listing.batch if batch else listing.usual:
            if usage.input_tokens > above:
                return price.cost(usage)
        return None

    def require(self, model: str) -> None:
        """Raises `ConfigError` if the model has no price."""
        if self.cost(model, Usage()) is None:
            remedy = f"add prices={{{model!r}: (input, output)}}"
            if _package_file() is None:
                remedy += ", or install the built-in ones: pip install 'creche[prices]'"
            raise ConfigError(f"the budget has no price for {model}; {remedy}")


def _listing(model: str) -> _Listing:
    listing = _listings.get(model)
    if listing is None or _has_expired(listing):
        listing = _listings[model] = _load(model)
    return listing


def _has_expired(listing: _Listing) -> bool:
    return listing.expires is not None and listing.expires <= time.time()


def _package_file() -> Path | None:
    spec = importlib.util.find_spec("genai_prices")
    return Path(spec.origin) if spec and spec.origin else None


def _load(model: str) -> _Listing:
    """From the cache folder, or else from the package. A cache that cannot be used is done without."""
    package = _package_file() if ":" in model else None
    if package is None:
        return _Listing()
    key = f"{package} {package.stat().st_mtime_ns} {model}".encode(errors="replace")
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    path = folder / "creche" / "prices" / f"{hashlib.sha256(key).hexdigest()[:32]}.json"
    with contextlib.suppress(OSError, ValueError):
        listing = msgspec.json.decode(path.read_bytes(), type=_Listing)
        if not _has_expired(listing):
            return listing
    listing = _look_up(model)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(listing))
    return listing


def _look_up(model: str) -> _Listing:
    import genai_prices

    vendor, _, name = model.partition(":")
    now = datetime.datetime.now(datetime.UTC)
    nothing = genai_prices.Usage(input_tokens=0, output_tokens=0)
    try:
        usual = genai_prices.calc_price(nothing, name, provider_id=vendor, genai_request_timestamp=now)
    except LookupError:
        return _Listing()
    batch = genai_prices.calc_price(
        nothing, name, provider_id=vendor, genai_request_timestamp=now, price_context={"processing": "batch"}
    )
    expires = None
    if isinstance(usual.model.prices, list):
        expires = (math.floor(now.timestamp() / _QUARTER_HOUR) + 1) * _QUARTER_HOUR
    return _Listing(_tiers(usual.model_price), _tiers(batch.model_price), expires)


def _tiers(model_price: object) -> _Tiers:
    rates: list[Any] = [getattr(model_price, key) for key in _KEYS]
    if rates[0] is None and vars(model_price):  # It is paid for in something other than tokens.
        return []
    starts = {-1, *(tier.start for rate in rates for tier in getattr(rate, "tiers", ()))}
    tiers: _Tiers = []
    for start in sorted(starts, reverse=True):
        input, output, cached, cache_write = (_above(start, rate) for rate in rates)
        tiers.append((start, Price(input or 0, output or 0, cached=cached, cache_write=cache_write)))
    return tiers


def _above(start: int, rate: Any) -> float | None:
    if rate is None:
        return None
    if not hasattr(rate, "tiers"):
        return float(rate)
    return float([rate.base, *(tier.price for tier in rate.tiers if tier.start <= start)][-1])
