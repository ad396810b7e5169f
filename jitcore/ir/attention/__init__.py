"""The ops for `flex_attention` and its masks, each of which also runs with torch alone.

`functions.py` has the recorded form of a score function or a mask function. `source.py` and `masks.py` have the ops of
a source trace, and `lowered.py` those that lowering makes of attention. `chunks.py` runs attention in bounded memory.
"""

from jitcore.ir.attention.functions import PointFunction
from jitcore.ir.attention.masks import MaskMaker
from jitcore.ir.attention.source import FlexAttention

__all__ = ["FlexAttention", "MaskMaker", "PointFunction"]
