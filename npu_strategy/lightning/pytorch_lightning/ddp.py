"""The Trainer's `npu_ddp`."""

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from npu_strategy.runtime.torch_patches import register_comm_hook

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
        if (hook := self._ddp_comm_hook) is not None:
            hook = hook if self._ddp_comm_wrapper is None else self._ddp_comm_wrapper(hook)
            register_comm_hook(self.model, self._ddp_comm_state, hook)
