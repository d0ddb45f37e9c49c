"""Tests whether a back end or precision loses more AP50 than a limit, or the data are too few to tell."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from ..benchmarks.bootstrap import Interval, Resampled

WITHIN, BEYOND, UNDECIDED = "within the limit", "beyond the limit", "too few objects to tell"

# The rule of three: a change that none of n objects shows may still befall 3 in n, and each costs 100 / n points.
# Without it, a few images on which both sides happen to agree would prove that they always do.
_UNSEEN_POINTS = 300


@dataclass(frozen=True)
class ApTest:
    """A non-inferiority test: the 95% interval of a change in AP50, against the loss that is allowed."""

    change: Interval  # in points of AP50; negative for a loss
    limit: float  # the loss that is allowed, in points
    objects: int  # the number of labelled objects in the dataset

    @property
    def verdict(self) -> str:
        """WITHIN or BEYOND if the whole interval lies on that side of the limit, and otherwise UNDECIDED."""
        if self.change.low >= -self.limit:
            return WITHIN
        if self.change.high < -self.limit:
            return BEYOND
        return UNDECIDED

    @property
    def objects_needed(self) -> int | None:
        """About how many objects would decide it, if a measured loss stays as it is. A gain is taken for chance."""
        if self.verdict != UNDECIDED:
            return None
        # No number decides a loss right at the limit, so plan for one that is half a limit away from it.
        margin = max(abs(min(self.change.value, 0) + self.limit), self.limit / 2)
        half_width = (self.change.high - self.change.low) / 2
        needed = _UNSEEN_POINTS / margin
        if not math.isclose(half_width, _UNSEEN_POINTS / self.objects):  # then the bootstrap's is the wider
            needed = max(needed, self.objects * (half_width / margin) ** 2)
        needed = max(needed, 1.5 * self.objects)
        return int(float(f"{needed:.2g}"))  # rounded to two significant digits

    def __str__(self) -> str:
        change = f"AP50 changes by {self.change:+.2f}"
        if self.verdict == UNDECIDED:
            needed = f"about {self.objects_needed:,} are needed, and there are {self.objects:,}"
            return f"{change}: {UNDECIDED} whether it falls by more than {self.limit:g}; {needed}"
        return f"{change}: {self.verdict} of {self.limit:g}"

    def to_json(self) -> dict[str, Any]:
        decision = {"verdict": self.verdict, "objects_needed": self.objects_needed}
        return {**asdict(self), "change": self.change._asdict(), **decision}


def compare_ap50(reference: Resampled, candidate: Resampled, limit: float, objects: int) -> ApTest:
    """Test the candidate's paired change in AP50 against a loss of `limit` points, on a dataset of `objects`."""
    value, low, high = (candidate - reference).interval("ap50")
    unseen = _UNSEEN_POINTS / objects
    return ApTest(Interval(value, min(low, value - unseen), max(high, value + unseen)), limit, objects)
