import http.client
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from diffdet.data.drawing import encode_image
from diffdet.data.simulation import radar_scene
from diffdet.data.video import video_writer
from diffdet.engine.graphs.editing import parse
from diffdet.engine.graphs.pooling import pooling_nodes

EXAMPLES = Path(__file__).parents[1] / "examples"
SCENE, SHIPS = radar_scene(128, 256)


@pytest.mark.parametrize(("milliseconds", "step"), [(0, 1), (10**6, 4)])
def test_the_camera_loop_stops_at_its_deadline(tmp_path, milliseconds, step):
    with video_writer(tmp_path / "a.mp4", 10) as add:
        add(SCENE)
    out = subprocess.check_output([sys.executable, EXAMPLES / "camera.py", tmp_path / "a.mp4", str(milliseconds)])
    assert out.startswith(f"frame 0, after step {step}: ship".encode())


def test_the_service_answers_several_clients_at_once():
    with subprocess.Popen([sys.executable, EXAMPLES / "service.py", "0"], stdout=subprocess.PIPE, text=True) as service:

        def post(content):
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
            connection.request("POST", "/", content)
            with connection.getresponse() as response:
                return response.status, json.load(response)

        try:
            port = int(service.stdout.readline().rpartition(":")[2])
            with ThreadPoolExecutor(4) as pool:
                refusal, first, *others = pool.map(post, [b"no image", *[encode_image(SCENE, ".png")] * 3])
        finally:
            service.kill()
    assert refusal[0] == 400 and refusal[1]["error"].startswith("the upload is not")
    assert others == [first] * 2 and len(first[1]["detections"]) == len(SHIPS)


def test_trtexec_is_given_a_graph_with_plugin_nodes_and_all_its_shapes(tmp_path):
    double = tmp_path / "trtexec"  # a test double, which keeps what it is given
    double.write_text('#!/bin/sh\ncp "${1#--onnx=}" head.onnx\necho "$@"\n')
    double.chmod(0o755)
    environment = {**os.environ, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    out = subprocess.check_output(
        [sys.executable, EXAMPLES / "trtexec.py", "--useCudaGraph"], cwd=tmp_path, env=environment, text=True
    )
    head = parse((tmp_path / "head.onnx").read_bytes())
    assert pooling_nodes(head) and not head.functions and "libdiffdet_plugins.so" in out and "--useCudaGraph" in out
    assert all(f"{tensor.name}:" in out for tensor in head.graph.inputs) and "p2:1x128x160x96" in out
