"""Detects in one image under many settings, with only one run of the backbone on each tile."""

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
        """Run the `jobs`, which differ only in their settings, on one run of the backbone.

        Consecutive jobs with the same steps, boxes and seed also share their DDIM steps, and differ only in NMS.
        """
        sampler, variants = self.detector.sampler, [job.settings for job in jobs]
        rows: list[np.ndarray] = []
        with sampler.exclusive():
            run = sampler.encoded(max(jobs, key=lambda job: job.settings.boxes))
            for _, group in itertools.groupby(variants, lambda variant: (variant.steps, variant.boxes, variant.seed)):
                same_sampling = list(group)
                run.begin(max(same_sampling, key=lambda variant: variant.pooled_steps))
                for _ in range(same_sampling[0].steps):
                    run.step()
                for settings in same_sampling:
                    rows += run.suppress(settings)
        return Finished(rows)


def sweep(detector: Detector, source: Source, variants: Sequence[Settings]) -> list[Detections]:
    """Return the detections under each of the `variants`. The first of them sets how the image is read and tiled."""
    return TileRunner(_SharedBackbone(detector).start, variants).detect_one(load(source, variants[0].read_options))
