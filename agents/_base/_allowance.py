"""What replies and refusals alike say of rate limits."""

import attrs


@attrs.frozen(kw_only=True)
class Allowance:
    """What a vendor's headers said of one rate limit. `reset` is the seconds until it is full again."""

    unit: str
    """`requests`, `tokens`, `input_tokens` or `output_tokens`."""
    limit: float | None = None
    remaining: float | None = None
    reset: float | None = None
