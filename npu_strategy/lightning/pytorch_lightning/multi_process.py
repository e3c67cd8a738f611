"""What the Trainer's DDP, FSDP and model-parallel strategies have in common."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist

from npu_strategy.lightning import _checkpoint
from npu_strategy.lightning._accelerator import empty_cache
from npu_strategy.lightning._distributed import OverHccl, reduce_without_average

from ._upstream import pl

_RANDOM_STATES = "npu_random_state_by_rank"
_MAY_BE_SHARDED = ("state_dict", "optimizer_states")


class MultiProcessStrategy(OverHccl, pl.strategies.ParallelStrategy):
    """Saves CPU tensors and every rank's random state, and restores those when a fit resumes."""

    _namespace = pl.__name__

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return reduce_without_average(super().reduce, tensor, group, reduce_op)  # type: ignore[safe-super]

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        states: list[Any] = [None] * self.world_size
        if "optimizer_states" in checkpoint and self._ranks_save_together(filepath):
            dist.all_gather_object(states, _checkpoint.random_state([self.root_device]))
            checkpoint = {**checkpoint, _RANDOM_STATES: states}
        if self.is_global_zero:
            # A sharding strategy has moved the weights to the CPU already, in its own way.
            kept = _MAY_BE_SHARDED if self.restore_checkpoint_after_setup else ()
            rest = {key: value for key, value in checkpoint.items() if key not in kept}
            checkpoint = {**checkpoint, **_checkpoint.on_cpu(rest)}
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        empty_cache()
        checkpoint = super().load_checkpoint(*args, **kwargs)
        # These strategies restore their optimizers here, and are not asked again.
        if not self.lightning_restore_optimizer and self._is_fitting():
            self._restore_random_state(checkpoint)
        return checkpoint

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        self._restore_random_state(checkpoint)

    def _ranks_save_together(self, filepath: str | Path) -> bool:
        """Not after an exception or SLURM's signal, when a collective would cost the file."""
        module = self.lightning_module
        interrupted = module is not None and module.trainer.interrupted
        signalled = Path(filepath).name.startswith("hpc_ckpt_")
        return dist.is_initialized() and not (interrupted or signalled)

    def _is_fitting(self) -> bool:
        return self.lightning_module is not None and self.lightning_module.trainer.state.fn == "fit"

    def _restore_random_state(self, checkpoint: Mapping[str, Any]) -> None:
        states = checkpoint.get(_RANDOM_STATES, ())
        # With another number of ranks the batches differ too, so there is no run to equal.
        if len(states) == self.world_size:
            _checkpoint.restore_random_state(states[self.global_rank], [self.root_device])
