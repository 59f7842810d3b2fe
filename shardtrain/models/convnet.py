"""The built-in image classifier."""

from torch import Tensor, nn


def _stage(channels_in: int, channels_out: int, stride: int) -> nn.Module:
    # GroupNorm sees one sample at a time, so the result does not depend on the micro-batch.
    return nn.Sequential(
        nn.Conv2d(channels_in, channels_out, kernel_size=3, stride=stride, padding=1, bias=False),
        nn.GroupNorm(8 if channels_out % 8 == 0 else 1, channels_out),
        nn.ReLU(),
    )


class ConvNet(nn.Module):
    def __init__(self, width: int, stages: int, channels: int, classes: int) -> None:
        super().__init__()
        self.stages = nn.Sequential(
            _stage(channels, width, stride=1),
            *(_stage(width << stage, 2 * width << stage, stride=2) for stage in range(stages)),
        )
        self.head = nn.Linear(width << stages, classes)

    def forward(self, images_BCHW: Tensor) -> Tensor:
        return self.head(self.stages(images_BCHW).mean((2, 3)))
