"""Compiles a bundle's graphs through Polygraphy, as strongly typed networks."""

import logging
from dataclasses import replace

import onnx_ir as ir

from ....errors import DiffdetError, first_line
from ....geometry.resize import STRIDE
from ...bundle import Bundle, Variant
from ...cuda import driver
from ...cuda.tuning import fusing_is_allowed
from ...graphs.editing import array_of, serialise
from ...graphs.fusing import fuse_filters
from ...graphs.layout import drop_output_transposes
from ...graphs.lowering import at_precision, input_shapes, lower_backbone, lower_head
from ...graphs.plan import PLUGIN, STANDARD, Pooling
from ...graphs.pooling import pooling_nodes
from ..interface import Shape
from .library import library
from .store import Engines, Plan, Profile, Record, building

log = logging.getLogger(__name__)


def compile_graph(model: ir.Model, profile: Profile) -> bytes:
    """The serialised engine of a lowered graph. This may rewrite `model`."""
    trt = library()  # chooses the edition, so it comes before Polygraphy
    from polygraphy.backend import trt as polygraphy
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    smallest = input_shapes(model, Shape(1, STRIDE, STRIDE, 1))
    largest = input_shapes(model, Shape(profile.batch, profile.size, profile.size, profile.boxes))
    ranges = polygraphy.Profile()
    for name in smallest:
        ranges.add(name, smallest[name], largest[name], largest[name])
    channels_last = drop_output_transposes(model)
    try:
        with G_LOGGER.verbosity(G_LOGGER.ERROR):
            builder, network, parser = polygraphy.network_from_onnx_bytes(serialise(model), strongly_typed=True)
            made = sum(layer.type == trt.module.LayerType.PLUGIN_V3 for layer in network)
            wanted = len(pooling_nodes(model))
            if made != wanted:
                raise DiffdetError(f"{trt.name} made {made} of {wanted} plugin layers; report this")
            trt.store_channels_last(network, channels_last)
            config = trt.builder_config(builder, network, ranges)
            return bytes(polygraphy.engine_bytes_from_network((builder, network, parser), config, trt.timing_cache()))
    except PolygraphyException as error:
        message = f"{trt.name} could not build the engine ({first_line(error)}); try smaller limits"
        raise DiffdetError(message) from error


def _compile_head(head: ir.Model, record: Record, prefix: str, files: dict[str, bytes]) -> Plan:
    """Add the head's engines, and the weights that its kernels read, to `files`."""
    plan: list[str | Pooling] = []
    for part in lower_head(head, record.route):
        if isinstance(part, Pooling):
            if part.filter:
                name = f"{prefix}{len(plan) + 1}"
                files[name] = array_of(head.graph.initializers[part.filter.parameters]).tobytes()
                part = replace(part, filter=replace(part.filter, parameters=name))
            plan.append(part)
        else:
            plan.append(f"{prefix}{len(plan) + 1}")
            files[f"{prefix}{len(plan)}"] = compile_graph(part, record.profile)
    return tuple(plan)


def build(bundle: Bundle, precision: str, profile: Profile, route: str | None = None) -> Engines:
    """Build and store the engines, by default for the best route. Nothing is stored unless all succeed."""
    trt, gpu = library(), driver.first_gpu()
    if not trt.rtx and not gpu:
        raise DiffdetError(f"{trt.name} needs a GPU to build engines, and none was found; build on the target")
    if gpu and (obstacle := trt.obstacle(gpu)):
        raise DiffdetError(obstacle)
    variant = Variant(bundle, precision)
    models = at_precision(variant.graphs(), precision, variant.fp32_tensors)
    if trt.rtx and precision == "int8":
        log.warning("%s moves more bytes in int8 than in fp16, and is likely to be slower; prefer fp16", trt.name)
    record = Record.wanted(bundle, precision, profile, route)
    with building(bundle):
        log.info("building %s engines with %s; this happens once, and can take minutes", precision, trt.name)
        if record.route == PLUGIN:
            trt.load_plugin()
        files = {"backbone": compile_graph(lower_backbone(models["backbone"]), profile)}
        fused = models["head"].clone()
        record = replace(record, head=_compile_head(models["head"], record, "head", files))
        if record.route != STANDARD and precision != "fp32" and fusing_is_allowed() and fuse_filters(fused):
            record = replace(record, fused_head=_compile_head(fused, record, "fused", files))
        return Engines.save(bundle, record, files)
