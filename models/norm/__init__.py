"""Normalization for small mini-batches. It imports only torch and `ops`; docs/normalization-rule.md has the rule."""

from .controller import NormController
from .layer import CmBN
from .methods import METHODS, Method, Phase
from .per_image import PER_IMAGE, ImageNorm

__all__ = ["METHODS", "PER_IMAGE", "CmBN", "ImageNorm", "Method", "NormController", "Phase"]
