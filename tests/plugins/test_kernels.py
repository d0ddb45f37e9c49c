"""The kernels' device code against PyTorch and the host twins: on a GPU, and in a simulator on the CPU."""

import copy
import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffdet.data.images import resize
from diffdet.geometry.resize import Resize
from diffdet.models import kernels
from diffdet.models.pooling import roi_align
from diffdet.models.spec import PoolSpec
from diffdet.models.stage import Norm
from diffdet.plugins import native
from support import needs, random_boxes, shaken

pytestmark = [pytest.mark.usefixtures("library"), pytest.mark.xdist_group("kernels")]
SOURCES = Path(__file__).parents[2] / "plugins"


@pytest.fixture(scope="module")
def simulated_library(tmp_path_factory):
    """The kernels compiled by g++, with each launch turned into a call of simulator.h."""
    needs(shutil.which("nvcc"), "nvcc, for CUDA's headers")
    folder = tmp_path_factory.mktemp("simulator")
    for name in ("layers", "nms", "resize", "roi_align"):
        source = (SOURCES / f"{name}.cu").read_text()
        launch = r"([\w:]+(?:<\w+, \w+>)?)<<<(.*)>>>(\(.*\));"
        (folder / f"{name}.cpp").write_text(re.sub(launch, r"simulator::launch(\2, [&] { \1\3; });", source))
    options = ["-std=c++17", "-O1", "-shared", "-Xcompiler=-fPIC", "-cudart=none", "-I", SOURCES]
    command = ["nvcc", *options, "-include", Path(__file__).with_name("simulator.h"), *folder.glob("*.cpp")]
    subprocess.run([*command, "-o", folder / "simulated.so"], check=True)
    return ctypes.CDLL(str(folder / "simulated.so"))


@pytest.fixture(params=["simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def put(request, monkeypatch):
    """Copies a tensor or a module to where the device code runs."""
    torch.manual_seed(0)
    if request.param == "simulator":
        simulated = request.getfixturevalue("simulated_library")
        monkeypatch.setattr(native, "library", lambda: simulated)
        monkeypatch.setattr(kernels, "_run", lambda kernel, _: kernel.run(0))
    with torch.no_grad():
        yield lambda thing: copy.deepcopy(thing).to("cuda" if request.param == "cuda" else "cpu")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.float16, 3e-3)])
@pytest.mark.parametrize(("channels", "bins", "orientations"), [(1, 20, 1), (3, 7, 1), (96, 5, 8), (256, 7, 1)])
@pytest.mark.parametrize("samples", [0, 2])
def test_roi_align(put, dtype, tolerance, channels, bins, orientations, samples):
    spec = PoolSpec((4, 8, 16), bins, samples, 30, orientations)
    maps = [torch.randn(2, 160 // s, 224 // s, channels).to(dtype) for s in spec.strides]
    boxes = torch.tensor(random_boxes(np.random.default_rng(0), 2, 11, sides=(0, 200)))
    boxes[0, :3] = torch.tensor([[90, 80, 0, 0, 0], [90, 80, 1500, 2, 0.1], [-500, 80, 20, 20, 1]])
    got = kernels.roi_align([put(m) for m in maps], put(boxes), spec)
    torch.testing.assert_close(got.cpu(), roi_align(maps, boxes, spec), atol=tolerance, rtol=0)


def test_wild_boxes_read_nothing_outside_the_maps(put):
    boxes = torch.tensor([[[torch.nan] * 5, [1e30, -1e30, 5, 5, 0], [torch.inf, 0, 9, 9, 1]]])
    assert not kernels.roi_align([put(torch.ones(1, 4, 4, 8))], put(boxes), PoolSpec(strides=(4,))).nan_to_num().any()


@pytest.mark.parametrize(
    ("batch", "steps", "count", "classes", "levels"),
    [(1, 1, 1, 1, 9), (2, 1, 33, 1, 9), (2, 3, 50, 4, 9), (1, 2, 550, 15, 2**24), (1, 2, 70, 5, 1)],
)
def test_nms(put, batch, steps, count, classes, levels):
    rng = np.random.default_rng(count)
    boxes = torch.tensor(random_boxes(rng, batch, steps, count))
    scores = torch.tensor(rng.integers(0, levels, (batch, steps, count, classes)) / levels).float()

    def run(move, stream):
        tensors = [move(t) for t in (boxes, scores, torch.full((batch, steps * count, 7), torch.nan))]
        arguments = native.Nms(*(t.data_ptr() for t in tensors), None, steps, batch, count, classes, 0.3)
        workspace = move(torch.full((arguments.workspace_bytes(),), 255, dtype=torch.uint8))
        arguments.workspace = workspace.data_ptr()
        arguments.run(stream)
        return tensors[2].cpu()

    assert torch.equal(run(put, 0), run(torch.clone, None))


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("size", [(300, 417), (33, 70), (96, 128)])
def test_resize(put, antialias, size):
    image, rule = torch.randint(256, (*size, 3), dtype=torch.uint8), Resize(128, 128, antialias=antialias)
    source, canvas = put(image), put(torch.full((*rule.canvas(size), 3), 99, dtype=torch.uint8))
    sizes = *size, *rule.scaled(size), *rule.canvas(size)
    native.Resize(source.data_ptr(), canvas.data_ptr(), 3 * size[1], *sizes, 3, False, antialias).run(0)
    wanted = resize(image.numpy(), rule)
    np.testing.assert_array_equal(canvas.cpu()[: wanted.shape[0], : wanted.shape[1]], wanted)


@pytest.mark.parametrize("width", [8, 96, 256])
@pytest.mark.parametrize("relu", [False, True])
def test_norm_of_values_whose_squares_overflow_fp16(put, width, relu):
    layer, (x, residual) = shaken(Norm(width, relu)), (300 * torch.randn(2, 3, 7, width)).half()
    for extra in (residual, None):
        got = kernels.norm(put(x), None if extra is None else put(extra), put(layer).half(), relu)
        wanted = layer(x.float(), None if extra is None else extra.float())
        torch.testing.assert_close(got.float().cpu(), wanted, atol=4e-3, rtol=1e-3)


def test_an_overflow_is_not_hidden(put):
    assert kernels.norm(put(torch.full((1, 8), 1e6).half()), None, put(Norm(8)).half(), True).isnan().all()


def test_merge_and_max_pool(put):
    x, coarser, bias = (torch.randn(shape).half() for shape in ((2, 24, 10, 134), (2, 24, 5, 67), (24,)))
    assert torch.equal(kernels.max_pool(put(x)).cpu(), F.max_pool2d(x, 3, 2, 1))
    wanted = x.float() + bias[:, None, None] + F.interpolate(coarser, scale_factor=2)
    torch.testing.assert_close(kernels.merge(put(x), put(bias), put(coarser)).cpu(), wanted.half())
