"""The folder that `diffdet detect` fills."""

import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import yaml

from ..errors import DiffdetError, require
from . import formats
from .drawing import annotate, write_picture
from .files import check_writable, staged, write_bytes, write_json
from .journal import FINISHED, Journal
from .labels.coco import Coco
from .labels.sample import class_key
from .results import Detections
from .scenes import Pixels
from .sources import VIDEOS, absolute
from .video import Video, video_writer

log = logging.getLogger(__name__)
_OF_IMAGES = {"json": ".json", "picture": ".detections.jpg", "geojson": ".geojson"}
_OF_VIDEOS = {"json": ".jsonl", "picture": ".detections.mp4"}


def _distinct(wanted: Sequence[str], fuller: Sequence[str]) -> list[str]:
    """Names that differ even where letter case does not count: the wanted one, else the fuller, else numbered."""
    counts = Counter(name.lower() for name in wanted)
    names = [short if counts[short.lower()] == 1 else long for short, long in zip(wanted, fuller, strict=True)]
    counts = Counter(name.lower() for name in names)
    return [name if counts[name.lower()] == 1 else f"{name}~{number}" for number, name in enumerate(names)]


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEOS


def without_results(paths: list[Path], folder: Path) -> list[Path]:
    """Where the results lie among the inputs, an earlier run's pictures are no inputs."""
    if not (folder / FINISHED).exists():
        return paths
    ours = _OF_IMAGES["picture"], _OF_VIDEOS["picture"]
    return [p for p in paths if not (p.name.endswith(ours) and absolute(p).is_relative_to(absolute(folder)))]


class ResultFolder:
    """Names each result after its input's whole path below the inputs' common folder, so none collide."""

    def __init__(
        self,
        folder: Path,
        inputs: Sequence[Path],
        kinds: Sequence[str],
        classes: tuple[str, ...],
        settings: str,
        coco: Coco | None = None,
    ) -> None:
        self._folder, self._kinds, self._classes, self._coco = folder, kinds, classes, coco
        self._journal = Journal(folder, f"{settings}; {sorted(kinds)}")
        root = os.path.commonpath([absolute(path).parent for path in inputs]) if inputs else ""
        self._names = {path: absolute(path).relative_to(root) for path in inputs}
        # Other tools know an image by its stem.
        stems, fuller = [path.stem for path in inputs], [formats.word(str(name)) for name in self._names.values()]
        self._stems = dict(zip(inputs, _distinct(stems, fuller), strict=True))
        self._words = dict(zip(inputs, _distinct(list(map(formats.word, stems)), fuller), strict=True))
        self._task_files = [
            folder / "dota" / f"Task1_{name}.txt" for name in _distinct(*[list(map(formats.word, classes))] * 2)
        ]
        self._coco_ids = self._image_ids(inputs) if "coco" in kinds else {}
        self._check(inputs)
        self._stamps = {path: self._journal.stamp(path) for path in inputs}
        self._finished = {path for path in inputs if self._is_finished(path)}

    def _image_ids(self, inputs: Sequence[Path]) -> dict[Path, int | str]:
        if self._coco:
            ids = {Path(name).name: key for key, name in self._coco.images.items()}
            if unknown := [path for path in inputs if path.name not in ids]:
                raise DiffdetError(f"{self._coco.path} does not list {unknown[0].name}; leave it out")
            if len(ids) < len(self._coco.images) or len({path.name for path in inputs}) < len(inputs):
                raise DiffdetError(
                    f"two images share a file name, so {self._coco.path} cannot give their ids; rename one"
                )
            return {path: ids[path.name] for path in inputs}
        numbers = {path: int(stem) for path, stem in self._stems.items() if stem.isdecimal()}
        return dict(numbers) if len(set(numbers.values())) == len(inputs) else dict(self._stems)

    def _targets(self, source: Path) -> dict[str, Path]:
        endings = _OF_VIDEOS if is_video(source) else _OF_IMAGES
        targets = {
            kind: self._folder / f"{self._names[source]}{endings[kind]}" for kind in endings.keys() & self._kinds
        }
        if "yolo" in self._kinds:
            targets["yolo"] = self._folder / "yolo" / "labels" / f"{self._stems[source]}.txt"
        return targets

    def _check(self, inputs: Sequence[Path]) -> None:
        if "geojson" in self._kinds:
            require("the format geojson", "geo")
        sources = {path.resolve() for path in (*inputs, *([self._coco.path] if self._coco else []))}
        for target in (self._folder / "coco.json", *(t for path in inputs for t in self._targets(path).values())):
            check_writable(target)
            if target.resolve() in sources:
                raise DiffdetError(f"{target} is an input and would be overwritten; choose another --out")

    def _is_finished(self, source: Path) -> bool:
        return self._journal.has(self._names[source], source) and all(map(Path.exists, self._targets(source).values()))

    def unfinished(self) -> list[Path]:
        """The inputs that no earlier run with the same settings has done."""
        return [path for path in self._names if path not in self._finished]

    def write(self, source: Path, image: Pixels, found: Detections) -> None:
        targets = self._targets(source)
        places = formats.geojson(source, found) if "geojson" in targets else None  # may fail, so before any write
        self._journal.forget(self._names[source])
        if places:
            write_json(targets["geojson"], places)
        if "json" in targets:
            about = {"image": str(source), "width": image.shape[1], "height": image.shape[0]}
            write_json(targets["json"], {**about, "detections": found.to_records()})
        if "yolo" in targets:
            write_bytes(targets["yolo"], formats.yolo_text(found, image.shape).encode())
        if "picture" in targets:
            write_picture(targets["picture"], annotate(image, found))
        self._journal.add(self._names[source], self._stamps[source], found)
        self._finished.add(source)

    def _recording(self, video: Video) -> dict[str, Path]:
        """A camera's files take the first free number, as they cannot be made again."""
        if not video.live:
            return self._targets(Path(video.name))
        number = 1
        while any((self._folder / f"camera-{number}{ending}").exists() for ending in _OF_VIDEOS.values()):
            number += 1
        return {kind: self._folder / f"camera-{number}{_OF_VIDEOS[kind]}" for kind in self._kinds}

    @contextmanager
    def frames(self, video: Video) -> Iterator[Callable[[np.ndarray, Detections], None]]:
        """What takes a video's frames in turn. The files appear at the end."""
        targets, count = self._recording(video), 0
        if not video.live:
            self._journal.forget(self._names[Path(video.name)])
        with ExitStack() as stack:
            lines = film = None
            if "json" in targets:
                lines = stack.enter_context(stack.enter_context(staged(targets["json"])).open("w", encoding="utf-8"))
            if "picture" in targets:
                film = stack.enter_context(video_writer(targets["picture"], video.rate))

            def add(frame: np.ndarray, found: Detections) -> None:
                nonlocal count
                if lines:
                    print(json.dumps({"frame": count, "detections": found.to_records()}), file=lines)
                if film:
                    film(annotate(frame, found))
                count += 1

            yield add

    def finish_video(self, source: Path) -> None:
        self._journal.add(self._names[source], self._stamps[source], None)

    def _results(self) -> Iterator[tuple[Path, Detections]]:
        return ((p, self._journal.read(name, self._classes)) for p, name in self._names.items() if p in self._finished)

    def _write_dota(self) -> None:
        """The server wants a file for every class, even an empty one."""
        with ExitStack() as stack:
            drafts = [stack.enter_context(staged(path)) for path in self._task_files]
            for draft in drafts:
                draft.touch()
            for source, found in self._results():
                lines = defaultdict(list)
                for label, line in formats.dota_lines(self._words[source], found):
                    lines[label].append(line)
                for label, own in lines.items():
                    with drafts[label].open("a", encoding="utf-8", errors="surrogateescape", newline="") as file:
                        file.writelines(own)

    def _write_coco(self) -> None:
        categories: Sequence[int | None] = formats.coco_category_ids(self._classes)
        if self._coco:
            ids = {class_key(name): key for key, name in self._coco.classes.items()}
            categories = [ids.get(class_key(name)) for name in self._classes]
            if absent := [name for name in self._classes if class_key(name) not in ids]:
                log.warning("coco.json leaves out %s, which %s lacks", ", ".join(absent), self._coco.path)
        records = (
            r for p, found in self._results() for r in formats.coco_records(self._coco_ids[p], found, categories)
        )
        with staged(self._folder / "coco.json") as draft, draft.open("w") as file:
            file.write("[")
            file.writelines(("," if number else "") + "\n" + json.dumps(r) for number, r in enumerate(records))
            file.write("\n]\n")

    def finish(self) -> None:
        """Write the files that cover all finished images, those of earlier runs included."""
        if self._finished and "dota" in self._kinds:
            self._write_dota()
        if self._finished and "coco" in self._kinds:
            self._write_coco()
        if self._finished and "yolo" in self._kinds:
            names = yaml.safe_dump({"names": dict(enumerate(self._classes))}, allow_unicode=True)
            write_bytes(self._folder / "yolo" / "names.yaml", names.encode())
