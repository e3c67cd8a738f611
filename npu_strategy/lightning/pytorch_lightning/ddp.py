"""The Trainer's `npu_ddp`."""

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from ._upstream import pl
from .multi_process import MultiProcessStrategy


class NPUDDPStrategy(MultiProcessStrategy, pl.strategies.DDPStrategy):
    """One process and one copy of the model per NPU. It takes `DDPStrategy`'s arguments."""

    def _setup_model(self, model: Module) -> DistributedDataParallel:
        # LightningCLI reads this call to learn which arguments the strategy accepts.
        return DistributedDataParallel(
            module=model, device_ids=[self.root_device.index], **self._ddp_kwargs
        )

    def _register_ddp_hooks(self) -> None:
        assert isinstance(self.model, DistributedDataParallel)
        pl.overrides.distributed._register_ddp_comm_hook(
            self.model, self._ddp_comm_state, self._ddp_comm_hook, self._ddp_comm_wrapper
        )
