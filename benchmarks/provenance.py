"""What a measurement must record so that someone else can repeat it."""

from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ..engine.bundle import WEIGHTS, Bundle
from . import machine


@dataclass(frozen=True)
class Provenance:
    command: str | None  # None when called from Python
    version: str  # of diffdet
    date: str  # ISO 8601, in UTC
    model_sha256: str | None  # of the bundle's weights; None when no model ran
    threads: int | None  # that the back end computes with on the CPU; None when there are none, or it cannot tell
    cores: int  # that this process may run on

    @classmethod
    def record(cls, command: str | None, bundle: Bundle | None = None, backend: str | None = None) -> "Provenance":
        """Describe a measurement taken now. Leave out `bundle` and `backend` if no model ran."""
        from .. import __version__

        return cls(
            command=command,
            version=__version__,
            date=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            model_sha256=model_hash(bundle) if bundle else None,
            threads=backend_threads(backend) if backend else None,
            cores=machine.usable_cores(),
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def rows(self) -> list[tuple[str, str]]:
        """Return titles and values for a page, without those that do not apply."""
        rows = [
            ("Command", self.command),
            ("Version", f"diffdet {self.version}"),
            ("Date", self.date),
            ("SHA-256 of the weights", self.model_sha256),
            ("Threads", f"{self.threads}; usable cores: {self.cores}" if self.threads else None),
        ]
        return [(title, value) for title, value in rows if value]


def model_hash(bundle: Bundle) -> str:
    """Return the SHA-256 of the weights, as `sha256sum` prints it, or of the graphs if the bundle has no weights."""
    return bundle.manifest.files.get(WEIGHTS) or bundle.manifest.graphs_hash


def backend_threads(backend: str) -> int | None:
    """Ask a back end how many CPU threads it computes with. TensorRT has none."""
    if backend == "torch":
        import torch

        return torch.get_num_threads()
    if backend == "openvino":
        return _openvino_threads()
    if backend in ("onnxruntime", "simulator"):
        return _onnxruntime_threads()
    return None


def _one_node_graph() -> bytes:
    import onnx.parser

    text = '<ir_version: 8, opset_import: ["": 17]> relu (float[1] x) => (float[1] y) { y = Relu(x) }'
    return bytes(onnx.parser.parse_model(text).SerializeToString())


def _openvino_threads() -> int:
    from ..engine.backends.onnxruntime import thread_limit
    from ..engine.backends.openvino import library

    core = library().Core()
    compiled = core.compile_model(core.read_model(_one_node_graph()), "CPU", {"INFERENCE_NUM_THREADS": thread_limit()})
    return int(compiled.get_property("INFERENCE_NUM_THREADS"))


def _onnxruntime_threads() -> int | None:
    """ONNX Runtime does not tell the size that it chose for its pool, so count the threads that a session starts."""
    from ..engine.backends.onnxruntime import Session, thread_limit

    if thread_limit():
        return thread_limit()
    tasks = Path("/proc/self/task")
    if not tasks.is_dir():
        return None
    graph = _one_node_graph()
    sessions = [Session(graph)]  # the first in a process may start other threads too
    before = set(tasks.iterdir())
    sessions.append(Session(graph))
    return len(set(tasks.iterdir()) - before) + 1  # the caller's thread works too
