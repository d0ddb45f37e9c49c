"""Compiles a bundle's graphs to TensorRT engines through Polygraphy, as strongly typed networks."""

import logging
from dataclasses import replace

import onnx_ir as ir

from ....errors import DiffdetError, first_line
from ....geometry.resize import STRIDE
from ...bundle import Bundle, BundleAtPrecision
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
from .store import EngineMetadata, Pipeline, Profile, StoredEngines, build_lock

log = logging.getLogger(__name__)


def compile_graph(model: ir.Model, profile: Profile) -> bytes:
    """Compile a lowered graph, and return the serialised engine. This may modify `model`."""
    trt = library()  # tells Polygraphy which edition of TensorRT to use, so it must come before these imports
    from polygraphy.backend import trt as polygraphy
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    smallest = input_shapes(model, Shape(1, STRIDE, STRIDE, 1))
    largest = input_shapes(model, Shape(profile.batch, profile.size, profile.size, profile.boxes))
    ranges = polygraphy.Profile()
    for name in smallest:
        ranges.add(name, min=smallest[name], opt=largest[name], max=largest[name])
    channels_last = drop_output_transposes(model)
    try:
        with G_LOGGER.verbosity(G_LOGGER.ERROR):
            builder, network, parser = polygraphy.network_from_onnx_bytes(serialise(model), strongly_typed=True)
            plugin_layers = sum(layer.type == trt.module.LayerType.PLUGIN_V3 for layer in network)
            plugin_nodes = len(pooling_nodes(model))
            if plugin_layers != plugin_nodes:
                raise DiffdetError(f"{trt.name} made {plugin_layers} of {plugin_nodes} plugin layers; report this")
            trt.store_channels_last(network, channels_last)
            config = trt.builder_config(builder, network, ranges)
            return bytes(polygraphy.engine_bytes_from_network((builder, network, parser), config, trt.timing_cache()))
    except PolygraphyException as error:
        message = f"{trt.name} could not build the engine ({first_line(error)})"
        raise DiffdetError(f"{message}; try a smaller --max-batch, --max-boxes or --max-size") from error


def _compile_head(head: ir.Model, metadata: EngineMetadata, prefix: str, files: dict[str, bytes]) -> Pipeline:
    """Compile the head and return its pipeline. Its engines, and the fused kernel's weights, are added to `files`."""
    pipeline: list[str | Pooling] = []
    for number, part in enumerate(lower_head(head, metadata.route), start=1):
        name = f"{prefix}{number}"
        if not isinstance(part, Pooling):
            files[name] = compile_graph(part, metadata.profile)
            pipeline.append(name)
        elif part.filter:
            files[name] = array_of(head.graph.initializers[part.filter.parameters]).tobytes()
            pipeline.append(replace(part, filter=replace(part.filter, parameters=name)))
        else:
            pipeline.append(part)
    return tuple(pipeline)


def build(bundle: Bundle, precision: str, profile: Profile, route: str | None = None) -> StoredEngines:
    """Build a bundle's engines and store them. Nothing is stored unless all of them build.

    `route` is how RoIAlign runs. By default that is the plugin if it is usable, and otherwise the kernel.
    """
    trt, gpu = library(), driver.first_gpu()
    if not trt.rtx and not gpu:
        raise DiffdetError(f"{trt.name} needs a GPU to build engines, and none was found; build on the target")
    reason = trt.unavailable_reason(gpu) if gpu else None
    if reason:
        raise DiffdetError(reason)
    variant = BundleAtPrecision(bundle, precision)
    models = at_precision(variant.graphs(), precision, variant.fp32_tensors)
    if trt.rtx and precision == "int8":
        log.warning("%s moves more bytes in int8 than in fp16, and is likely to be slower; prefer fp16", trt.name)
    metadata = EngineMetadata.for_this_machine(bundle, precision, profile, route)
    with build_lock(bundle):
        log.info("building %s engines with %s; this happens once, and can take minutes", precision, trt.name)
        if metadata.route == PLUGIN:
            trt.load_plugin()
        files = {"backbone": compile_graph(lower_backbone(models["backbone"]), profile)}
        fused_head = models["head"].clone()  # now, since compiling modifies the graph
        metadata = replace(metadata, head=_compile_head(models["head"], metadata, "head", files))
        may_fuse = metadata.route != STANDARD and precision != "fp32" and fusing_is_allowed()
        if may_fuse and fuse_filters(fused_head):
            metadata = replace(metadata, fused_head=_compile_head(fused_head, metadata, "fused", files))
        return StoredEngines.save(bundle, metadata, files)
