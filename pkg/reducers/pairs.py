"""Moved to ratio.py and covariance.py."""

from .covariance import Covariance as Covariance
from .ratio import Ratio as Ratio
