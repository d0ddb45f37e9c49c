"""Frames from video files, cameras and network streams, and annotated video."""

from .reading import Frame, Video
from .writing import video_writer

__all__ = ["Frame", "Video", "video_writer"]
