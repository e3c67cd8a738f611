"""Finds variables that were meant for the job and that nothing on Ascend reads."""

from collections.abc import Iterator, Mapping

from npu_strategy._config.values import nearest
from npu_strategy._config.variables import ALLOC_CONF
from npu_strategy._env import MASK

_COUNTERPARTS = {
    "CUDA_VISIBLE_DEVICES": MASK,
    "PYTORCH_CUDA_ALLOC_CONF": ALLOC_CONF,
    "CUDA_LAUNCH_BLOCKING": "ASCEND_LAUNCH_BLOCKING",
    "NCCL_SOCKET_IFNAME": "HCCL_SOCKET_IFNAME",
}
# What follows HCCL_ in the variables of HCCL's user guide, and in those that torch_npu reads.
_HCCL_NAMES = """
    ALGO ALG_MULTIPLE_DIMENSION_SPLIT_RATIO ALG_TUNER_PLUGIN ASYNC_ERROR_HANDLING BLOCKING_WAIT
    BUFFSIZE CONNECT_TIMEOUT DEBUG_CONFIG DESYNC_DEBUG DETERMINISTIC DFS_CONFIG DIAGNOSE_ENABLE
    ENTRY_LOG_ENABLE EVENT_TIMEOUT EXEC_TIMEOUT HOST_RDMA_UDP_PORTS_LIST HOST_SOCKET_PORT_RANGE
    IF_BASE_PORT IF_IP INTER_HCCS_DISABLE INTRA_PCIE_ENABLE INTRA_ROCE_ENABLE LOGIC_SUPERPOD_ID
    MULTI_QP_THRESHOLD NPU_SOCKET_PORT_RANGE OP_EXPANSION_MODE OP_RETRY_ENABLE OP_RETRY_PARAMS
    RDMA_PCIE_DIRECT_POST_NOSTRICT RDMA_QPS_PER_CONNECTION RDMA_QP_PORT_CONFIG_PATH RDMA_RETRY_CNT
    RDMA_SL RDMA_TC RDMA_TIMEOUT SOCKET_FAMILY SOCKET_IFNAME UB_MULTI_CHANNEL_NUM WHITELIST_DISABLE
    WHITELIST_FILE ZERO_COPY
"""


def stray_variables(environ: Mapping[str, str]) -> Iterator[str]:
    """Yield a note for each of CUDA's variables that lacks its counterpart, and each misspelling.

    A name that is like none of HCCL's gets no note, since a newer release may read it.
    """
    for name, counterpart in _COUNTERPARTS.items():
        if environ.get(name) and counterpart not in environ:
            yield f"{name} has no effect on NPUs; set {counterpart} instead"
    known = _HCCL_NAMES.split()
    for name in sorted(environ):
        prefix, _, rest = name.partition("_")
        if prefix.upper() != "HCCL" or (prefix == "HCCL" and rest in known):
            continue
        if guesses := " or ".join(f"HCCL_{guess}" for guess in _guesses(rest, known)):
            yield f"{name} is not a known variable of HCCL; did you mean {guesses}?"


def _guesses(name: str, known: list[str]) -> list[str]:
    """Return the names that `name` is short for, or else the one that it is spelt almost like.

    One word in common is not enough: IB_DISABLE, carried over from NCCL, is not WHITELIST_DISABLE.
    """
    words = set(name.upper().split("_"))
    longer = []
    for other in known:
        its_words = set(other.split("_"))
        if words <= its_words and 2 * len(words) >= len(its_words):
            longer.append(other)
    if longer:
        return longer
    guess = nearest(name, known, likeness=0.8)
    return [guess] if guess else []
