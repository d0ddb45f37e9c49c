"""The `tensorrt` back end."""

from ....errors import DiffdetError, installed
from ...bundle import GRAPHS, PROBE, Bundle, BundleAtPrecision
from ...checks import probe
from ...cuda import driver, tuning
from ...cuda.bindings_calls import BindingsCalls
from ...cuda.driver_device import DriverDevice
from ..interface import Backend, Graphs, Shape
from .execution import EngineGraphs, LoadedEngines
from .library import ContextFactory, library
from .store import EngineMetadata, Profile, StoredEngines, build_command, build_lock


def _open_device() -> DriverDevice:
    """Open the GPU through pycuda if that is installed, and otherwise through cuda-bindings."""
    if not installed("pycuda"):
        return DriverDevice(BindingsCalls())
    from ...cuda.pycuda_calls import PycudaCalls

    return DriverDevice(PycudaCalls())


class TensorRtBackend(Backend):
    """Runs stored engines, and builds them first if none fit. `route` chooses how RoIAlign runs, as in `build`."""

    cuda: DriverDevice

    def __init__(self, bundle: Bundle, precision: str, route: str | None = None) -> None:
        self._bundle, self._route = bundle, route
        self.precision = precision
        self.device = str(driver.gpu_name())
        self._loaded: LoadedEngines | None = None
        self.cuda = _open_device()
        try:
            with self.active():
                self._engines_for(probe.SHAPE)
        except BaseException:
            self.close()
            raise

    def limits(self, shape: Shape) -> Profile:
        return self._engines_for(shape).metadata.profile

    def graphs(self, shape: Shape) -> Graphs:
        return EngineGraphs(self._engines_for(shape))

    def close(self) -> None:
        with self.active():
            self._unload()
        super().close()

    def _engines_for(self, shape: Shape) -> LoadedEngines:
        """Return the loaded engines if they accept this shape. Otherwise replace them with larger ones."""
        if self._loaded and self._loaded.metadata.profile.covers(shape):
            return self._loaded
        profile = self._loaded.metadata.profile if self._loaded else Profile.of(self._bundle)
        with build_lock(self._bundle):
            stored = self._find_or_build(shape, profile.extended_to(shape))
            self._unload()
            contexts = ContextFactory(library(), stored.metadata.stem)
            fused = stored.metadata.checked_on.get(self.device)
            if fused is None:  # these engines have not run on this GPU before
                fused = self._probe_and_tune(stored, contexts)
                stored.mark_checked(self.device, fused)
            self.fused = fused and tuning.fusing_is_allowed()
            self._loaded = LoadedEngines(stored, self.cuda, contexts, self.fused)
        self.batch = stored.metadata.profile.batch
        return self._loaded

    def _find_or_build(self, shape: Shape, profile: Profile) -> StoredEngines:
        """Return the largest stored engines that run here and accept `shape`, or else build some for `profile`."""
        wanted = EngineMetadata.for_this_machine(self._bundle, self.precision, profile, self._route)
        stored = StoredEngines.find_all(self._bundle)
        same_model = [engines for engines in stored if engines.metadata.graphs == wanted.graphs]
        usable = [
            engines
            for engines in same_model
            if engines.metadata.is_compatible(wanted) and engines.metadata.profile.covers(shape)
        ]
        if usable:
            return max(usable, key=lambda engines: engines.metadata.profile)
        if not all(self._bundle.has(file) for file in GRAPHS.values()):
            available = "; ".join(_describe(engines.metadata) for engines in same_model) or "there are none"
            raise DiffdetError(
                f"no engine in {self._bundle.path} ({available}) fits {_describe(wanted)} with {shape.boxes} boxes; "
                f"copy the .onnx files there and run: {build_command(self._bundle, wanted)}"
            )
        from .builder import build  # imports onnx, which loading does not need

        return build(self._bundle, self.precision, profile, self._route)

    def _probe_and_tune(self, stored: StoredEngines, contexts: ContextFactory) -> bool:
        """Refuse engines that fail the probe on this GPU. Return whether the fused head is the one to use."""
        unfused = LoadedEngines(stored, self.cuda, contexts, fused=False)
        self._probe(unfused)
        if not stored.metadata.fused_head or not tuning.fusing_is_allowed():
            return False
        fused = LoadedEngines(stored, self.cuda, contexts, fused=True)
        profile = stored.metadata.profile
        job = tuning.typical_job(self._bundle.manifest, profile.boxes, profile.size)

        def milliseconds(use_fused: bool) -> float:
            return tuning.frame_milliseconds(self.cuda, EngineGraphs(fused if use_fused else unfused), job)

        return tuning.fused_is_better(lambda: self._probe(fused), milliseconds)

    def _probe(self, engines: LoadedEngines) -> None:
        simulated_errors = BundleAtPrecision(self._bundle, self.precision).probe_errors
        subject = f"the {self.precision} engine on {self.device}"
        probe.check(EngineGraphs(engines), self._bundle.read(PROBE), self.precision, subject, simulated_errors)

    def _unload(self) -> None:
        if self._loaded:
            self.cuda.synchronize()
            self._loaded.contexts.save_cache()
            self._loaded = None


def _describe(metadata: EngineMetadata) -> str:
    return f"{metadata.precision} by {metadata.tensorrt} for {metadata.gpu or 'any RTX GPU'}"
