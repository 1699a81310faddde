"""The `algorithm.*` keys."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, model_validator

from vla_rl.config.validation import Settings

Share = Annotated[float, Field(ge=0, le=1)]


class AlgorithmSettings(Settings):
    group_size: Annotated[int, Field(ge=2, le=1024)] = 8
    """Episodes a group. A group shares one scene."""
    filter: bool = True
    """Drop groups whose success rate is outside the bounds, and play others in their place."""
    filter_low: Share = 0.1
    """Lowest success rate of a kept group, 0 to 1."""
    filter_high: Share = 0.9
    """Highest success rate of a kept group, 0 to 1."""
    clip_low: Share = 0.2
    """The probability ratio of a token is clipped at 1 minus this."""
    clip_high: NonNegativeFloat = 0.28
    """The probability ratio of a token is clipped at 1 plus this."""

    @model_validator(mode="after")
    def _some_group_can_pass(self) -> "AlgorithmSettings":
        rates = (successes / self.group_size for successes in range(self.group_size + 1))
        if self.filter and not any(self.filter_low <= rate <= self.filter_high for rate in rates):
            raise ValueError(
                f"No group of {self.group_size} has a success rate from algorithm.filter_low={self.filter_low} "
                f"to algorithm.filter_high={self.filter_high}. Widen the bounds."
            )
        return self
