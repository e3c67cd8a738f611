"""The Trainer's `npu_dp`: one process that drives several NPUs."""

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from .single_device import OneProcessStrategy
from .upstream import pl

if TYPE_CHECKING:
    from npu_strategy.parallel._engine import Engine

T = TypeVar("T")

_STEPS = {
    "fit": ("training_step", "validation_step"),
    "validate": ("validation_step",),
    "test": ("test_step",),
    "predict": ("predict_step",),
}


class ReplicatingStrategy(OneProcessStrategy, pl.strategies.ParallelStrategy):
    """To Lightning this is one device, the first: hooks, callbacks and optimizers run there."""

    strategy_name: str
    global_rank = local_rank = node_rank = 0
    world_size = 1
    num_nodes = 1

    def __init__(
        self,
        *,
        loss_reduction: Literal["mean", "sum"] | Callable[[Any], float | Tensor] | None = None,
        split_batch: Callable[[Any, int], Sequence[tuple[Any, int]]] | None = None,
        verify: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._options: dict[str, Any] = {
            "loss_reduction": loss_reduction,
            "split_batch": split_batch,
            "verify": verify,
        }
        self._running: Engine | None = None

    @property
    def _engine(self) -> "Engine":
        assert self._running is not None, "The strategy is not set up."
        return self._running

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices
        return self.parallel_devices[0]

    @property
    def distributed_sampler_kwargs(self) -> None:  # type: ignore[override]
        return None

    def _configure_launcher(self) -> None:
        """There is nothing to launch, but this is when the Trainer's arguments are all known."""
        assert self.cluster_environment is not None
        if self.num_nodes > 1 or self.cluster_environment.world_size() > 1:
            raise ValueError(
                "`npu_dp` drives all its NPUs from one process. For several processes or nodes, use"
                " `strategy='npu_ddp'`."
            )
        if self._layer_sync is not None:
            raise ValueError("`sync_batchnorm=True` needs `strategy='npu_ddp'`.")

    def setup(self, trainer: "pl.Trainer") -> None:
        from npu_strategy.lightning._journal import LogJournal
        from npu_strategy.parallel._engine import Engine

        self._running = Engine(self._devices, journal=LogJournal, **self._options)
        super().setup(trainer)

    def teardown(self) -> None:
        if self._running is not None:
            self._running.close()
            for carrier, times in self._running.reductions.items():
                pl.utilities.rank_zero_info(
                    f"{self.strategy_name}: gradients were summed over"
                    f" {len(self._devices)} NPUs {times} times, through {carrier}."
                )
        self._running = None
        super().teardown()

    def model_to_device(self) -> None:
        assert self.model is not None
        self.model.to(self.root_device)

    def reduce(self, tensor: T, *args: Any, **kwargs: Any) -> T:
        return tensor

    def all_gather(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return tensor

    def broadcast(self, obj: T, src: int = 0) -> T:
        return obj

    def barrier(self, name: str | None = None) -> None:
        pass

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_running": None}


class NPUDataParallelStrategy(ReplicatingStrategy):
    """`npu_dp`: runs each step on a shard of the batch on every NPU, and merges what it did.

    Args:
        loss_reduction: How the loss was reduced, where that cannot be read from it: "mean" over
            samples, "sum", or a function from a shard of the batch to its weight in a mean.
        split_batch: Replaces the splitting along dimension 0. It gets the batch and the number of
            devices, and returns up to that many pairs of a shard and its number of samples.
        verify: Compare the first training batch with one device, and raise if it differs.
    """

    strategy_name = "npu_dp"

    def setup(self, trainer: "pl.Trainer") -> None:
        module = trainer.lightning_module
        assert trainer.state.fn is not None
        if trainer.state.fn == "fit" and not module.automatic_optimization:
            raise ValueError(
                "`npu_dp` runs `training_step` once for each device, so it cannot call the"
                " optimizer there. For manual optimization use `strategy='npu_dp_forward'`."
            )
        for step in _STEPS[trainer.state.fn.value]:
            if "dataloader_iter" in inspect.signature(getattr(module, step)).parameters:
                raise ValueError(
                    f"`{step}` takes a `dataloader_iter`, so `npu_dp` has no batch to split. Use"
                    " `strategy='npu_dp_forward'`."
                )
        super().setup(trainer)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        before = self._scheduler_steps()
        with self.precision_plugin.train_step_context():
            output = self._step("training_step", *args, **kwargs)
        if len(self._devices) > 1 and any(s.last_epoch != n for s, n in before):
            raise RuntimeError(
                "`npu_dp` runs `training_step` once for each device, so it cannot step a scheduler"
                " there. Return the scheduler from `configure_optimizers` with `'interval':"
                " 'step'`, or use `strategy='npu_dp_forward'`."
            )
        return output

    def _scheduler_steps(self) -> list[tuple[LRScheduler, int]]:
        module = self.lightning_module
        found = (
            *(config.scheduler for config in self.lr_scheduler_configs),
            *vars(module).values(),
        )
        return [(each, each.last_epoch) for each in found if isinstance(each, LRScheduler)]

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.precision_plugin.val_step_context():
            return self._step("validation_step", *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.precision_plugin.test_step_context():
            return self._step("test_step", *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.precision_plugin.predict_step_context():
            return self._step("predict_step", *args, **kwargs)

    def _step(self, name: str, batch: Any, *args: Any, **kwargs: Any) -> Any:
        from npu_strategy.parallel._engine import Call

        module = self.lightning_module
        assert module is not None

        def invoke(replica: Any, shard: Any) -> Any:
            return getattr(replica, name)(shard, *args, **kwargs)

        def move(shard: Any, device: torch.device) -> Any:
            dataloader_idx = args[1] if len(args) > 1 else 0
            return module._call_batch_hook(
                "transfer_batch_to_device", shard, device, dataloader_idx
            )

        call = Call(module, name, batch, invoke, move=move, has_loss=name != "predict_step")
        return self._engine.run(call)
