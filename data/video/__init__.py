"""Read frames from video files, cameras and network streams, and write annotated video."""

from .reading import Frame, Video
from .writing import video_writer

__all__ = ["Frame", "Video", "video_writer"]
