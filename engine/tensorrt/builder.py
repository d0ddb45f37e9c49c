"""Compiles a bundle's graphs through Polygraphy, as strongly typed networks."""

import logging
from collections.abc import Collection
from dataclasses import replace

from ...errors import DiffdetError, first_line
from ...geometry.resize import STRIDE
from .. import gpu
from ..bundle import GRAPHS, Bundle
from ..calibrated import Variant
from ..sampling import Shape
from .library import library
from .store import Engines, Profile, Record, building

log = logging.getLogger(__name__)


def compile_graph(
    graph: bytes, precision: str, profile: Profile, plugins: bool, wide: Collection[str] = ()
) -> tuple[bytes, int]:
    """A serialised engine, and the number of its plugin layers."""
    trt = library()  # chooses the edition, so it comes before Polygraphy
    from polygraphy.backend import trt as polygraphy
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    from .lowering import input_shapes, lower, plugin_nodes

    model = lower(graph, precision, plugins, wide)
    if plugins:
        trt.load_plugins()
    smallest = input_shapes(model, Shape(1, STRIDE, STRIDE, 1))
    largest = input_shapes(model, Shape(profile.batch, profile.size, profile.size, profile.boxes))
    ranges = polygraphy.Profile()
    for name in smallest:
        ranges.add(name, smallest[name], largest[name], largest[name])
    try:
        with G_LOGGER.verbosity(G_LOGGER.ERROR):
            parsed = polygraphy.network_from_onnx_bytes(model.SerializeToString(), strongly_typed=True)
            layers = sum(layer.type == trt.module.LayerType.PLUGIN_V3 for layer in parsed[1])
            if layers != len(plugin_nodes(model)):
                raise DiffdetError(f"{trt.name} made {layers} of {len(plugin_nodes(model))} plugin layers; report this")
            config = trt.builder_config(ranges)
            return bytes(polygraphy.engine_bytes_from_network(parsed, config, trt.timing_cache())), layers
    except PolygraphyException as error:
        raise DiffdetError(
            f"{trt.name} could not build the engine ({first_line(error)}); try smaller limits"
        ) from error


def build(bundle: Bundle, precision: str, profile: Profile, plugins: bool = True) -> Engines:
    """Build and store both engines. Nothing is stored unless both succeed."""
    trt = library()
    if not trt.rtx and not gpu.gpu_name():
        raise DiffdetError(f"{trt.name} needs a GPU to build engines, and none was found; build on the target")
    variant = Variant(bundle, precision)
    graphs = {name: variant.graph(name) for name in GRAPHS}
    record = Record.wanted(bundle, precision, profile, plugins)
    with building(bundle):
        log.info("building %s engines with %s; this happens once, and can take minutes", precision, trt.name)
        built = {
            name: compile_graph(graph, precision, profile, bool(record.plugins), variant.wide(name))
            for name, graph in graphs.items()
        }
        record = replace(record, plugin_layers=sum(n for _, n in built.values()))
        return Engines.save(bundle, record, {name: plan for name, (plan, _) in built.items()})
