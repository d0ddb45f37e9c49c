"""The `tensorrt` back end."""

from ....errors import DiffdetError, installed
from ...bundle import GRAPHS, PROBE, Bundle, Variant
from ...checks import probe
from ...cuda import driver, tuning
from ...cuda.bindings_calls import BindingsCalls
from ...cuda.driver_device import DriverDevice
from ..interface import Backend, Graphs, Shape
from .execution import EngineGraphs, LoadedEngines
from .library import Contexts, library
from .store import Engines, Profile, Record, building


def _open_device() -> DriverDevice:
    if not installed("pycuda"):
        return DriverDevice(BindingsCalls())
    from ...cuda.pycuda_calls import PycudaCalls

    return DriverDevice(PycudaCalls())


class TensorRtBackend(Backend):
    """Loads stored engines that fit, and builds them where none do. Pooling takes the best `route` by default."""

    cuda: DriverDevice

    def __init__(self, bundle: Bundle, precision: str, route: str | None = None) -> None:
        self._bundle, self._route = bundle, route
        self.precision, self.device = precision, str(driver.gpu_name())
        self._loaded: LoadedEngines | None = None
        self.cuda = _open_device()
        try:
            with self.active():
                self._engines_for(probe.SHAPE)
        except BaseException:
            self.close()
            raise

    def _find(self, shape: Shape, base: Profile) -> Engines:
        wanted = Record.wanted(self._bundle, self.precision, base.fitting(shape), self._route)
        same_model = [engines for engines in Engines.stored(self._bundle) if engines.record.graphs == wanted.graphs]
        usable = [own for own in same_model if own.record.runs_as(wanted) and own.record.profile.holds(shape)]
        if usable:
            return max(usable, key=lambda engines: engines.record.profile)
        if not all(map(self._bundle.has, GRAPHS.values())):
            have = "; ".join(f"{e.record.precision} by {e.record.tensorrt} for {e.record.gpu}" for e in same_model)
            raise DiffdetError(
                f"no engine in {self._bundle.path} ({have or 'there are none'}) fits {self.precision} by "
                f"{wanted.tensorrt} on {wanted.gpu} with {shape.boxes} boxes; copy the .onnx files there and run: "
                + Engines(self._bundle, self._bundle.path, wanted).command
            )
        from .builder import build  # imports onnx, which loading does not need

        return build(self._bundle, self.precision, wanted.profile, self._route)

    def _engines_for(self, shape: Shape) -> LoadedEngines:
        """The loaded engines if they take this shape, and otherwise larger ones."""
        if self._loaded and self._loaded.record.profile.holds(shape):
            return self._loaded
        base = self._loaded.record.profile if self._loaded else Profile.of(self._bundle)
        with building(self._bundle):
            stored = self._find(shape, base)
            self._unload()
            contexts = Contexts(library(), stored.record.stem)
            fused = stored.record.checked_on.get(self.device)
            if fused is None:
                fused = self._try_out(stored, contexts)
                stored.mark_checked(self.device, fused)
            self.fused = fused and tuning.fusing_is_allowed()
            self._loaded = LoadedEngines(stored, self.cuda, contexts, self.fused)
        self.batch = stored.record.profile.batch
        return self._loaded

    def _try_out(self, stored: Engines, contexts: Contexts) -> bool:
        """Refuse engines that fail the probe on this GPU, and say whether the fused ones serve it better."""
        choices = [False, True] if stored.record.fused_head and tuning.fusing_is_allowed() else [False]
        loaded = {fused: LoadedEngines(stored, self.cuda, contexts, fused) for fused in choices}
        expected = Variant(self._bundle, self.precision).probe_errors
        subject, profile = f"the {self.precision} engine on {self.device}", stored.record.profile

        def check(fused: bool) -> None:
            probe.check(EngineGraphs(loaded[fused]), self._bundle.read(PROBE), self.precision, subject, expected)

        def milliseconds(fused: bool) -> float:
            job = tuning.typical_job(self._bundle.manifest, profile.boxes, profile.size)
            return tuning.frame_milliseconds(self.cuda, EngineGraphs(loaded[fused]), job)

        check(False)
        return True in loaded and tuning.fused_is_better(lambda: check(True), milliseconds)

    def _unload(self) -> None:
        if self._loaded:
            self.cuda.synchronize()
            self._loaded.contexts.save()
            self._loaded = None

    def limits(self, shape: Shape) -> Profile:
        return self._engines_for(shape).record.profile

    def graphs(self, shape: Shape) -> Graphs:
        return EngineGraphs(self._engines_for(shape))

    def close(self) -> None:
        with self.active():
            self._unload()
        super().close()
