"""Dask workers in local processes on 127.0.0.1."""

import os
import signal

import numpy as np
import pytest
from diffdet import Detector, DiffdetError
from diffdet.data.drawing import write_picture
from diffdet.data.simulation import radar_scene

distributed = pytest.importorskip("distributed")
psutil = pytest.importorskip("psutil")
OPTIONS = {"tile": 128, "boxes": 40, "steps": 2}


@pytest.fixture
def paths(tmp_path):
    for seed in range(14):
        image = radar_scene(*((384, 512) if seed == 3 else (128, 128)), seed)[0]
        image[200:, :250] = 0  # the scene has blank tiles
        write_picture(tmp_path / "in" / f"{seed:02}.png", image)
    (tmp_path / "in" / "05.png").write_bytes((tmp_path / "in" / "05.png").read_bytes()[:900])
    return sorted((tmp_path / "in").iterdir())


def test_two_workers_give_the_single_process_result_though_one_is_killed(paths):
    from diffdet.engine.cluster import Cluster

    with Cluster(2, None, "onnxruntime", None) as cluster:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        connections = [connection for process in processes for connection in process.net_connections()]
        listening = {connection.laddr.ip for connection in connections if connection.status == "LISTEN"}
        assert listening == {"127.0.0.1"} and cluster._client.scheduler.address.startswith("tls:")
        workers, results = list(cluster._client.run(os.getpid).values()), []
        for _, found in cluster.stream(paths, lambda share: None, **OPTIONS):
            results.append(found)
            if len(results) == 2:
                os.kill(workers[0], signal.SIGKILL)
    assert isinstance(results[5], DiffdetError) and len(results[3]) > 5
    for found, (_, expected) in zip(results, Detector(backend="onnxruntime").stream(paths, **OPTIONS), strict=True):
        if found is not results[5]:
            np.testing.assert_allclose(found.boxes, expected.boxes, atol=1e-3)


def test_detect_on_a_running_scheduler(cli, paths):
    settings = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, **settings) as cluster:
        code, out, _ = cli("detect", *paths[:3], "--scheduler", cluster.scheduler_address)
    assert (code, out) == cli("detect", *paths[:3])[:2] and out
