"""Which tile shapes CUTLASS 4.2 computes right. Standard library only: the build uses it too."""

from .config import Config, Shape, complete, is_3x
from .search import broken_rules, legal_configs, nearest_legal

__all__ = ["Config", "Shape", "broken_rules", "complete", "is_3x", "legal_configs", "nearest_legal"]
