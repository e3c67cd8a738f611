"""Lets the layers that cannot import `npu_dp` recognise its split tensors.

The classes are in `parallel/split.py`, which is too high for most of the code that meets them.
"""

#: `parallel/split.py` adds each class as it is defined. Until then there is no such tensor.
SPLIT_CLASSES: set[type] = set()
