"""Detect, align and embed the faces in images."""

from costheta.encoders.faces.pipeline import FaceModel

__all__ = ["FaceModel"]
