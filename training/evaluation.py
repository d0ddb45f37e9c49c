"""Runs a model in training as its users will: to measure it on `val`, and to choose its score threshold."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..benchmarks import accuracy
from ..data.labels import Sample
from ..engine.detector import Detector
from ..engine.settings import Options
from ..errors import plural
from ..models.base import Model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """The images that a run does not train on."""

    val: Sequence[Sample]  # show progress, and choose the best weights
    holdout: Sequence[Sample]  # from `train`; choose the score threshold
    options: Options  # how scenes and deep images are read
    left_out: Sequence[str] = ()  # for each dataset without val images, why

    def announce(self, model: Model) -> None:
        """Say what will be measured, and what cannot be."""
        for cause in self.left_out:
            log.info("not validated: %s; --val names images to validate on", cause)
        if self.val:
            log.info("validating on %s", plural(len(self.val), "image"))
        if not self.holdout:
            log.info("no images were kept apart (see --holdout), so the default score is %g", model.spec.score)

    def _match(self, model: Model, samples: Sequence[Sample]) -> accuracy.Scorer:
        with Detector(model, "torch", "fp32") as detector:
            results = list(accuracy.detect_all(detector, [sample.image for sample in samples], **self.options))
        return accuracy.match_all(samples, results)

    def validate(self, model: Model) -> accuracy.ClassAccuracy:
        """The mean over the classes on `val`, at the model's default steps and boxes."""
        return self._match(model, self.val).result().mean

    def with_best_score(self, model: Model) -> Model:
        """A copy of `model` whose default score threshold has the best F1 on the holdout."""
        if not self.holdout:
            return model
        score, count = self._match(model, self.holdout).best_score(), len(self.holdout)
        if score is None:
            log.info("nothing was found in the %d images kept apart, so the score stays %g", count, model.spec.score)
            return model
        log.info("the default score is %g, which has the best F1 on the %d images kept apart", score, count)
        scored = copy.deepcopy(model)
        scored.spec = replace(model.spec, score=score)
        return scored
