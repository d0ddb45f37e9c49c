"""One image under many settings, from one run of the backbone on each tile."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..data.results import Detections
from ..engine.detector import Detector
from ..engine.sampling import Finished, Job, Pending
from ..engine.settings import Settings
from ..engine.sources import Source, load
from ..engine.tiling import TileRunner


@dataclass(frozen=True)
class _SharedBackbone:
    detector: Detector

    def start(self, jobs: Sequence[Job]) -> Pending:
        """Neighbouring variants that differ only after the steps share those too."""
        sampler, variants = self.detector.sampler, [job.settings for job in jobs]
        rows: list[np.ndarray] = []
        with sampler.turn():
            run = sampler.encoded(max(jobs, key=lambda job: job.settings.boxes))
            for _, group in itertools.groupby(variants, lambda own: (own.steps, own.boxes, own.seed)):
                alike = list(group)
                run.begin(max(alike, key=lambda own: own.pooled_steps))
                for _ in range(alike[0].steps):
                    run.step()
                for settings in alike:
                    rows += run.suppress(settings)
        return Finished(rows)


def sweep(detector: Detector, source: Source, variants: Sequence[Settings]) -> list[Detections]:
    """The detections under each of the `variants`, which are read and tiled as the first is."""
    return TileRunner(_SharedBackbone(detector).start, variants).detect_one(load(source, variants[0].read_options))
