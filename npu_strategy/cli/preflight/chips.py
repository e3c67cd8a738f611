"""The memory of real chips, from `memory_size` in the platform files of CANN's runtime (2026-08).

Those files give none for the first generation or the 910B2C. They give 32 GiB for the 910B4-1,
which is also sold with 64, so that is left out too.
"""

_GIB = {
    32: ("910B4", "910_9363"),
    64: ("910B1", "910B2", "910B3", *(f"910_93{model}" for model in (62, 72, 81, 82, 91, 92))),
    128: ("950PR_9599",),
    144: ("950DT_9591",),
}
CAPACITY = {f"Ascend{model}": size << 30 for size, models in _GIB.items() for model in models}
