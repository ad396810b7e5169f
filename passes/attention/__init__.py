"""Makes kernels of `flex_attention`, in two passes.

`prepare_attention` runs after `decompose`. It decides which nodes become kernels, and adds the nodes that those need,
so that later passes fuse and share them like any others. `attention_kernels` runs after `fuse`, when the arguments of
the nodes are final, and describes each kernel.
"""

from jitcore.passes.attention.kernels import attention_kernels
from jitcore.passes.attention.preparation import prepare_attention

__all__ = ["attention_kernels", "prepare_attention"]
