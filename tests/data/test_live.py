"""Network streams, each from a server that the test starts on loopback."""

import io
import json
import socket
import socketserver
import struct
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from itertools import islice

import av
import numpy as np
import pytest
from diffdet import Detector, DiffdetError, Video
from diffdet.data.addresses import without_passwords
from diffdet.data.drawing import encode_image
from diffdet.data.levels import ReadOptions
from diffdet.data.simulation import radar_scene
from diffdet.data.video import network, video_writer
from diffdet.engine.sources import load

RATE, FRAMES = 50, 200
SECRET = "s3cret"
OK = b"HTTP/1.0 200 OK\r\n"


@pytest.fixture(autouse=True)
def brisk_and_without_a_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(network, "_FIRST_PAUSE", 0.01)


@pytest.fixture(scope="module")
def transport_stream():
    """H.264 in MPEG-TS, in one piece for each frame. A frame's brightness is its number."""
    buffer, pieces = io.BytesIO(), []
    with av.open(buffer, "w", "mpegts", container_options={"flush_packets": "1"}) as container:
        stream = container.add_stream("libx264", RATE, {"tune": "zerolatency", "g": "5", "qp": "1"})
        stream.codec_context.height = stream.codec_context.width = 64
        for number in range(FRAMES):
            start = buffer.tell()
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((64, 64, 3), number, np.uint8), "rgb24")))
            pieces.append(buffer.getvalue()[start:])
    return pieces


def paced(pieces):
    for piece in pieces:
        time.sleep(1 / RATE)
        yield piece


def read_request(handler):
    return list(iter(lambda: handler.rfile.readline().decode().strip(), ""))


@contextmanager
def serving(*answers):
    """Yield the port, and the first request of each connection. Each of the `answers` serves one, in turn."""
    requests = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with suppress(OSError):  # the client has left
                self.first = read_request(self)
                requests.append(self.first)
                if len(requests) <= len(answers):
                    answers[len(requests) - 1](self)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_address[1], requests
        finally:
            server.shutdown()


def http(pieces, head=OK):
    def answer(handler):
        handler.wfile.write(head + b"\r\n")
        for piece in paced(pieces):
            handler.wfile.write(piece)

    return answer


def rtsp(pieces):
    """MPEG-TS in RTP, interleaved on the control connection."""
    description = "v=0\r\ns=test\r\nc=IN IP4 127.0.0.1\r\nm=video 0 RTP/AVP 33\r\n"
    headers = {
        "DESCRIBE": f"Content-Length: {len(description)}\r\n\r\n{description}",
        "SETUP": "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n\r\n",
    }

    def answer(handler):
        request = handler.first
        while request:
            method, sequence = request[0].split()[0], next(line for line in request if line.startswith("CSeq"))
            handler.wfile.write((f"RTSP/1.0 200 OK\r\n{sequence}\r\n" + headers.get(method, "\r\n")).encode())
            request = None if method == "PLAY" else read_request(handler)
        for number, piece in enumerate(paced(pieces)):
            packet = struct.pack(">BBHII", 0x80, 33, number, number * 90_000 // RATE, 1) + piece
            handler.wfile.write(struct.pack(">cBH", b"$", 0, len(packet)) + packet)

    return answer


def motion_jpeg(count):
    picture = encode_image(radar_scene(128, 128)[0], ".jpg")
    part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(picture), picture)
    return http([part] * count, OK + b"Content-Type: multipart/x-mixed-replace; boundary=frame\r\n")


@pytest.mark.parametrize("protocol", [http, rtsp])
def test_a_stream_goes_on_after_a_dropped_connection_and_gives_up_in_the_end(protocol, transport_stream):
    frames = []
    with serving(protocol(transport_stream[:40]), protocol(transport_stream[100:140])) as (port, requests):
        address = f"{protocol.__name__.upper()}://admin:{SECRET}@127.0.0.1:{port}/live?password={SECRET}"
        with pytest.raises(DiffdetError, match="after 3 attempts") as error, Video(address, reconnects=3) as video:
            for frame in video.timed():
                frames.append(frame)
    shown = [round(frame.pixels.mean()) for frame in frames]
    assert video.live and len(requests) == 4
    assert shown == sorted(shown) and shown[0] < 42 and shown[-1] > 130
    assert len(frames) + video.dropped == frames[-1].number + 1
    assert SECRET not in "".join(traceback.format_exception(error.value)) + video.name


def test_a_slow_detector_always_gets_the_newest_frame(transport_stream):
    """The server runs on for 20 frames while each one is worked on, and then waits, so no clock is in the test."""
    turns = threading.Semaphore(0)

    def answer(handler):
        handler.wfile.write(OK + b"\r\n" + b"".join(transport_stream[:60]))
        for start in range(60, FRAMES, 20):
            if not turns.acquire(timeout=30):
                return
            handler.wfile.write(b"".join(transport_stream[start : start + 20]))

    with Detector() as detector, serving(answer) as (port, _), Video(f"http://127.0.0.1:{port}") as video:
        results = detector.watch(video, boxes=10, steps=1)
        for sent in range(80, 180, 20):
            turns.release()
            for _ in range(500):  # the work: until the last frames have been decoded
                if (video._captures._newest or [0])[0] >= sent - 3:
                    break
                time.sleep(0.01)
            assert next(results).frame.pixels.mean() == pytest.approx(sent - 2, abs=2.5)
        assert video.dropped >= 150
        turns.release(2)


def test_udp_with_a_stride(transport_stream):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    done = threading.Event()

    def send():
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
            for piece in paced(transport_stream):
                if done.is_set():
                    return
                sender.sendto(piece, ("127.0.0.1", port))

    sender = threading.Thread(target=send)
    sender.start()
    with Video(f"udp://127.0.0.1:{port}?localaddr=127.0.0.1", stride=4) as video:
        numbers = [frame.number for frame in islice(video.timed(), 4)]
    done.set()
    sender.join()
    assert len(numbers) == 4 and np.diff(numbers).min() >= 4


def test_the_command_records_a_stream_that_asks_for_a_password_and_never_shows_it(cli, tmp_path):
    challenge = http([], b'HTTP/1.0 401 Unauthorized\r\nWWW-Authenticate: Basic realm="camera"\r\n')
    with serving(challenge, motion_jpeg(30), motion_jpeg(30)) as (port, requests):
        address = f"http://admin:{SECRET}@127.0.0.1:{port}/user=admin_password={SECRET}"
        code, out, err = cli("detect", address, "--out", tmp_path, "--format", "json,csv,picture", "--reconnects", 1)
    lines = list(map(json.loads, (tmp_path / "camera-1.jsonl").read_text().splitlines()))
    assert "Authorization: Basic YWRtaW46czNjcmV0" in requests[1]
    assert code == 2 and "reconnecting" in err and "dropped" in err and f"lost http://127.0.0.1:{port}, after" in err
    assert lines[-1]["frame"] > 30 and lines[-1]["detections"] and lines[-1]["received"] > lines[0]["received"]
    assert SECRET not in out + err and not any(SECRET.encode() in path.read_bytes() for path in tmp_path.iterdir())


def test_a_file_on_a_web_server_gives_every_frame_once(tmp_path):
    with video_writer(tmp_path / "a.mp4", 10) as add:
        for number in range(20):
            add(np.full((64, 64, 3), number, np.uint8))
    content = (tmp_path / "a.mp4").read_bytes()
    whole = http([content], OK + b"Content-Length: %d\r\n" % len(content))
    with serving(whole) as (port, requests), Video(f"http://127.0.0.1:{port}/a.mp4") as video:
        assert (len(list(video)), video.live, len(requests)) == (20, False, 1)
    cut_short = http([content[:-30]], OK + b"Content-Length: %d\r\n" % len(content))
    with serving(cut_short) as (port, _), pytest.raises(DiffdetError, match="cut short"):
        list(Video(f"http://127.0.0.1:{port}/a.mp4"))


@pytest.mark.parametrize("kind", ["hls", "concat", "sdp", "redirection"])
def test_a_server_cannot_lead_to_another_address(kind, loopback):
    texts = {
        "hls": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{loopback.address}/a.ts\n#EXT-X-ENDLIST\n",
        "concat": f"ffconcat version 1.0\nfile {loopback.address}/a.ts\n",
        "sdp": "v=0\r\nc=IN IP4 127.0.0.1\r\nm=video 0 RTP/AVP 33\r\n",
    }
    if kind == "redirection":
        pytest.importorskip("av", "18")
        answer = http([], f"HTTP/1.0 302 Found\r\nLocation: {loopback.address}/a.ts\r\n".encode())
    else:
        answer = http([texts[kind].encode()])
    with serving(answer) as (port, requests), pytest.raises(DiffdetError, match="cannot open") as error:
        Video(f"http://127.0.0.1:{port}/a.m3u8?password={SECRET}")
    assert len(requests) == 1 and not loopback.log.exists()
    assert SECRET not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize("password", [SECRET, f"{SECRET}@{SECRET}", f"12/{SECRET}", f"{SECRET}#1", f"a {SECRET}"])
def test_no_refusal_shows_a_password(cli, password):
    with serving() as (port, _):
        rest = f"://admin:{password}@127.0.0.1:{port}/a"
        for arguments in (["ftp" + rest], ["http" + rest, "--workers", 2], ["a.png", "--track", "rtsp" + rest]):
            code, _, err = cli("detect", *arguments)
            assert code == 2 and "://" in err and SECRET not in err
        with pytest.raises(DiffdetError, match="Video") as error:
            load("rtsp" + rest, ReadOptions())
    assert SECRET not in str(error.value)
    pipeline = without_passwords(f'camera:rtspsrc location=rtsp{rest} user-pw="{password}" ! appsink')
    assert SECRET not in pipeline and pipeline.endswith("! appsink")
