"""Healthy video gives all its frames, damaged video is named, and what is written plays."""

import itertools
import resource
import shutil
import signal
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from diffdet import DiffdetError, Video
from diffdet.data.images import read_image
from diffdet.data.video import video_writer

SCENE = cv2.GaussianBlur(np.random.default_rng(0).normal(size=(64, 160, 3)), (0, 0), 2)
SCENE = (128 + SCENE * 40 / SCENE.std()).clip(0, 255).astype(np.uint8)
FRAMES = [np.ascontiguousarray(SCENE[:, 2 * n : 2 * n + 96]) for n in range(30)]
CONTAINERS = {
    "mp4": {"options": {"movflags": "faststart"}},
    "fragmented.mp4": {"options": {"movflags": "empty_moov", "frag_duration": "200000"}},
    "mov": {"options": {"movflags": "faststart"}, "codec": "mjpeg", "layout": "yuvj420p"},
    "mkv": {},
    "live.mkv": {"options": {"live": "1"}},
    "webm": {"codec": "libvpx"},
    "avi": {"codec": "mpeg4"},
    "wmv": {"codec": "wmv2"},
    "ts": {},
    "m2ts": {},
    "mpg": {"codec": "mpeg2video"},
    "flv": {},
    "ogv": {"codec": "libvpx", "options": {"page_duration": "100000"}},
    "mxf": {"codec": "mpeg2video"},
}


def write_video(path, frames=FRAMES, ticks=None, codec="libx264", layout="yuv420p", options=None, sound=0, turn=0):
    """Frames at `ticks` of 1/25 second, and `sound` seconds of silence."""
    with av.open(str(path), "w", options=options or {}) as file:
        stream = file.add_stream(codec, 25)
        context = stream.codec_context
        (context.height, context.width), context.pix_fmt = frames[0].shape[:2], layout
        if codec != "libx264":
            context.bit_rate = 2_000_000
        audio = file.add_stream("aac", 8000) if sound else None
        if turn:
            stream.set_display_rotation(turn)
        for pixels, tick in zip(frames, ticks or itertools.count(), strict=False):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.ndim == 3 else layout)
            frame.pts, frame.time_base = tick, Fraction(1, 25)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            file.mux([*audio.encode(silence), *audio.encode()])
    return path


def read(path, **options):
    """The frames, and the message of the error after them."""
    frames = []
    try:
        with Video(path, **options) as video:
            frames.extend(video.timed())
    except DiffdetError as error:
        return frames, str(error)
    return frames, None


def difference(a, b):
    return abs(a.astype(int) - b).mean()


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_whole_file_passes_and_a_cut_one_gives_its_good_frames_and_an_error(tmp_path, kind):
    path = write_video(tmp_path / f"a.{kind}", **CONTAINERS[kind])
    whole, error = read(path)
    assert (len(whole), error) == (30, None) and difference(whole[-1].pixels, FRAMES[-1]) < 12
    np.testing.assert_allclose([frame.time for frame in whole], np.arange(30) / 25, atol=1e-3)
    content = path.read_bytes()
    for share in (0.93, 0.85):
        path.write_bytes(content[: int(len(content) * share)])
        frames, error = read(path)
        assert frames and path.name in error and "cut short" in error
        for frame in frames:
            np.testing.assert_array_equal(frame.pixels, whole[round(frame.time * 25)].pixels)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_a_variable_rate_and_longer_sound_are_healthy(tmp_path, suffix):
    ticks = [n + 5 * (n // 4) for n in range(30)]
    frames, error = read(write_video(tmp_path / f"a.{suffix}", ticks=ticks, sound=9))
    assert error is None
    np.testing.assert_allclose([frame.time for frame in frames], np.array(ticks) / 25, atol=1e-3)


def test_a_cameras_own_trailer_and_a_broadcast_joined_late_are_healthy(tmp_path):
    path = write_video(tmp_path / "a.mp4")
    path.write_bytes(path.read_bytes() + b"vendor's data, which is no box")
    assert read(path)[1] is None
    content = write_video(tmp_path / "a.ts").read_bytes()
    (tmp_path / "late.ts").write_bytes(content[len(content) // 2 + 7 :] + content)
    frames, error = read(tmp_path / "late.ts")
    assert (len(frames), error) == (30, None)
    (tmp_path / "joined.ts").write_bytes(content * 2)
    frames, error = read(tmp_path / "joined.ts")
    assert (len(frames), error) == (60, None) and frames[-1].time == pytest.approx(59 / 25)


@pytest.mark.parametrize("kind", ["mp4", "fragmented.mp4", "mov", "mkv", "live.mkv", "webm", "ts"])
def test_a_hole_in_the_middle_is_named(tmp_path, kind):
    path = write_video(tmp_path / f"a.{kind}", **CONTAINERS[kind])
    content = bytearray(path.read_bytes())
    start, length = len(content) * 7 // 10, len(content) // 10
    content[start : start + length] = bytes(length)
    path.write_bytes(content)
    frames, error = read(path)
    assert 0 < len(frames) < 30 and "damaged" in error
    assert kind != "mov" or frames[-1].time == pytest.approx(29 / 25)


@pytest.mark.parametrize(("suffix", "how"), [("h264", {}), ("mjpeg", {"codec": "mjpeg", "layout": "yuvj420p"})])
def test_bare_streams_get_times_from_their_rate(tmp_path, suffix, how):
    frames, error = read(write_video(tmp_path / f"a.{suffix}", **how))
    assert error is None and [frame.time for frame in frames] == pytest.approx(np.arange(30) / 25)


@pytest.mark.parametrize("turn", [90, 180, -90])
def test_a_phones_rotation_is_applied(tmp_path, turn):
    frames, _ = read(write_video(tmp_path / "a.mp4", FRAMES[:2], turn=turn))
    assert difference(frames[0].pixels, np.rot90(FRAMES[0], turn // 90)) < 12


def test_iterating_goes_on_where_it_stopped_until_the_video_is_closed(tmp_path):
    with Video(write_video(tmp_path / "a.mp4")) as video:
        next(iter(video))
        assert next(video.timed()).number == 1
    assert list(video) == []


def test_ten_bit_colour_is_not_stretched(tmp_path):
    frames, _ = read(write_video(tmp_path / "a.mkv", [FRAMES[0] // 2], codec="ffv1", layout="yuv444p10le"))
    assert frames[0].levels is None and difference(frames[0].pixels, FRAMES[0] // 2) < 2


@pytest.mark.parametrize("layout", ["gray12le", "gray16le"])
def test_deep_video_keeps_steady_levels(tmp_path, layout):
    """After a closed shutter, something hot drifts in and out of view. Then the gain is switched."""
    scene = 1000 + 2 * FRAMES[0][..., 0].astype(np.uint16)
    hot = scene + (900 * cv2.GaussianBlur(np.pad(np.ones((8, 8)), ((28, 28), (80, 8))), (0, 0), 2)).astype(np.uint16)
    path = write_video(tmp_path / "a.mkv", [scene * 0, *[scene, hot] * 4, scene * 2], codec="ffv1", layout=layout)
    frames, _ = read(path)
    brightness = [frame.pixels[:, :48].mean() for frame in frames[1:]]
    assert frames[1].pixels.std() > 30 and abs(np.diff(brightness[:-1])).max() < 1
    assert difference(frames[-1].pixels, frames[1].pixels) < 1
    fixed, _ = read(path, levels=(1000, 1510))
    np.testing.assert_array_equal(fixed[1].pixels[..., 0], FRAMES[0][..., 0])


def test_a_playlist_leads_to_no_other_file_or_address(tmp_path, loopback):
    write_video(tmp_path / "private.ts")
    for target in ("private.ts", f"{loopback.address}/a.ts"):
        hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
        for script, name in itertools.product((f"ffconcat version 1.0\nfile {target}\n", hls), ("a.mp4", "a.m3u8")):
            (tmp_path / name).write_text(script)
            frames, error = read(tmp_path / name)
            assert not frames and "playlist" in error
    assert not loopback.log.exists()


def test_odd_names_and_titles(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as file:
        file.metadata["title"] = "cafe"
        stream = file.add_stream("ffv1", 25)
        file.mux([*stream.encode(av.VideoFrame(64, 64, "yuv420p")), *stream.encode()])
    (tmp_path / "a.mkv").write_bytes((tmp_path / "a.mkv").read_bytes().replace(b"cafe", b"caf\xe9"))
    for name in ("caf\udce9.mkv", "http:a%03d.mkv"):
        frames, error = read(shutil.copy(tmp_path / "a.mkv", tmp_path / name))
        assert (len(frames), error) == (1, None)


@pytest.mark.parametrize("live", [False, True])
def test_what_is_written_is_what_browsers_play_at_the_frames_own_times(tmp_path, live):
    times = [0, 0.04, 0.5, 0.54, 2]
    with video_writer(tmp_path / "a.mp4", 30000 / 1001, live) as add:
        for seconds in times:
            add(FRAMES[0][:63, :95], seconds)
    with av.open(str(tmp_path / "a.mp4")) as file:
        codec = file.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.height, codec.width) == ("h264", "yuv420p", 64, 96)
    content, (frames, error) = (tmp_path / "a.mp4").read_bytes(), read(tmp_path / "a.mp4")
    assert error is None and content.index(b"moov") < content.index(b"mdat")
    assert [frame.time for frame in frames] == pytest.approx(times) and difference(frames[0].pixels, FRAMES[0]) < 8


def test_a_write_that_fails_is_not_published(cli, tmp_path):
    noise = list(np.random.default_rng(0).integers(0, 256, (8, 192, 256, 3), np.uint8))
    command = ["detect", write_video(tmp_path / "a.mp4", noise), "--out", tmp_path / "out", "--format", "picture"]
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
    try:
        code, _, err = cli(*command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert code == 2 and "cannot write the results of" in err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("folder", "frames", "code"),
    [("video-trimmed", 18, 0), ("video-variable-rate", 30, 0), ("video-mts", 5, 0), ("video-cut-short", 19, 2)],
)
def test_the_field_files(cli, shared, tmp_path, folder, frames, code):
    result = cli("detect", shared / "field" / folder, "--out", tmp_path, "--steps", 1, "--boxes", 20)
    assert result[0] == code and ("cut short" in result[2]) == bool(code)
    assert len(next(tmp_path.glob("*.jsonl")).read_text().splitlines()) == frames
    assert len(read(next(tmp_path.glob("*.mp4")))[0]) == frames


def test_the_deep_field_video_gives_the_pixels_of_its_still(shared):
    frames, _ = read(shared / "field/thermal-levels/deep.mkv")
    assert len(frames) == 2
    for frame in frames:
        np.testing.assert_array_equal(frame.pixels, read_image(shared / "field/thermal-levels/deep.png"))
