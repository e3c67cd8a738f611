"""Train with batches that the loader's workers write straight into device memory.

python examples/device_loader.py                            # on Ascend hardware
NPU_STRATEGY_CONFIG=sim python examples/device_loader.py    # on a simulated device
"""

import torch
from torch import nn

import npu_strategy
from npu_strategy.data import DataLoader


class Stripes(torch.utils.data.Dataset):
    """Noisy images. The label says which of four rows is brighter."""

    def __len__(self) -> int:
        return 1024

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        label = index % 4
        image = torch.randn(4, 64)
        image[label] += 1
        return image, label


def main() -> None:
    print(f"Training on {npu_strategy.describe()}")
    torch.manual_seed(0)
    # A worker opens a device context as it starts, so keep the workers between epochs.
    loader = DataLoader(
        Stripes(), batch_size=32, shuffle=True, num_workers=2, persistent_workers=True, device="npu"
    )
    model = nn.Sequential(nn.Flatten(), nn.Linear(4 * 64, 4)).to("npu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for epoch in range(3):
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: batches on {images.device}, loss {loss.item():.3f}")


# The workers import this file.
if __name__ == "__main__":
    main()
