"""The Trainer's `npu_dp`: one process that drives several NPUs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from .single_device import OneProcessStrategy
from .upstream import pl

if TYPE_CHECKING:
    from npu_strategy.parallel import Engine

T = TypeVar("T")


class NPUDataParallelStrategy(OneProcessStrategy, pl.strategies.ParallelStrategy):
    """`npu_dp`: runs each step once, on tensors that lie in pieces on the NPUs.

    To Lightning this is one device, the first: hooks, callbacks and optimizers run there.

    Args:
        verify: On the first batch, compare each split function with one device, and raise if it
            differs.
        shard: Keep the weights in pieces on all the devices, and with them their gradients and
            the optimizers' state. `strategy="npu_dp_sharded"` sets this.
    """

    strategy_name = "npu_dp"
    global_rank = local_rank = node_rank = 0
    world_size = 1
    num_nodes = 1
    _engine: "Engine | None" = None
    _shard = False

    def __init__(self, *, verify: bool = False, shard: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._verify, self._shard = verify, shard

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

    def setup(self, trainer: "pl.Trainer") -> None:
        from npu_strategy.parallel import Engine

        self._engine = Engine([device.index for device in self._devices], verify=self._verify)
        super().setup(trainer)

    def teardown(self) -> None:
        if self._engine is not None:
            for carrier, times in self._engine.sums.counts.items():
                pl.utilities.rank_zero_info(
                    f"{self.strategy_name}: gradients were summed over"
                    f" {len(self._devices)} NPUs {times} times, through {carrier}."
                )
        self._engine = None
        super().teardown()

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Leave a model that will be sharded on the CPU, since it may not fit on one NPU."""
        on_the_cpu = self.precision_plugin.tensor_init_context
        with on_the_cpu() if self._shard else super().tensor_init_context(empty_init):
            yield

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Keep the weights' copies for the next batch, and put off the sum of the gradients."""
        assert self._engine is not None
        with self._engine.sums.accumulating():
            yield

    def model_to_device(self) -> None:
        from npu_strategy.parallel import sharding

        assert self.model is not None
        if self._shard:
            sharding.shard(self.model, [device.index for device in self._devices])
        else:
            self.model.to(self.root_device)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        from npu_strategy.parallel import sharding

        state = super().lightning_module_state_dict()
        return sharding.on_host(state) if self._shard else state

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
        return {**super().__getstate__(), "_engine": None}

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().training_step, args, kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().validation_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().test_step, args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().predict_step, args, kwargs)

    def _step(self, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        assert self._engine is not None
        assert self.lightning_module is not None
        # A step that takes a `dataloader_iter` fetches its batches itself.
        batch = None if isinstance(args[0], Iterator) else args[0]
        return self._engine.run(self.lightning_module, lambda: step(*args, **kwargs), batch)
