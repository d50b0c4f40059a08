"""Detector analyses, written on trainmap's public API alone."""

from .lit import LitPixels

__all__ = ["LitPixels"]
