"""A one-stage detector after CenterNet (Zhou et al. 2019): a cell says whether a box is centred in it.

The data is a folder with boxes.jsonl, whose rows are {"image": PATH, "labels": [...], "boxes_xyxy": [...]}.
Nothing here knows of ranks or engines.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

WIDTH, HEIGHT = 128, 96
Sample = tuple[Tensor, Tensor, Tensor]  # the image; boxes as centre and size, from 0 to 1; their classes


class Boxes(torch.utils.data.Dataset[Sample]):
    def __init__(self, split: str, root: str) -> None:
        self.root, self.augment = Path(root), split == "train"
        lines = (self.root / "boxes.jsonl").read_text(encoding="utf-8-sig").splitlines()
        rows = [json.loads(line) for line in lines if line.strip()]
        self.classes = sorted({label for row in rows for label in row["labels"]})
        self.rows = [row for index, row in enumerate(rows) if (index % 6 == 0) == (split == "eval")]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Sample:
        row = self.rows[index]
        with Image.open(self.root / row["image"]) as image:
            corners = torch.tensor(row["boxes_xyxy"]).view(-1, 2, 2) / torch.tensor(image.size)
            pixels = (
                torch.tensor(np.array(image.convert("RGB").resize((WIDTH, HEIGHT)))).permute(2, 0, 1) / 255
            )
        boxes = torch.cat([corners.mean(1), corners[:, 1] - corners[:, 0]], dim=1)
        if self.augment and torch.rand(()) < 0.5:
            pixels, boxes[:, 0] = pixels.flip(2), 1 - boxes[:, 0]
        return (
            pixels,
            boxes,
            torch.tensor([self.classes.index(name) for name in row["labels"]], dtype=torch.long),
        )


def collate(samples: list[Sample]) -> dict[str, Tensor]:
    """Images differ in their number of boxes, so the boxes are joined, each with its image's index."""
    images, boxes, labels = zip(*samples, strict=True)
    owners = torch.cat([torch.full_like(own, index) for index, own in enumerate(labels)])
    return {
        "images": torch.stack(images),
        "boxes": torch.cat(boxes),
        "labels": torch.cat(labels),
        "owners": owners,
    }


class Detector(nn.Module):
    def __init__(self, classes: int, width: int = 16) -> None:
        super().__init__()
        stages = [(3, width, 2), (width, 2 * width, 2), (2 * width, 4 * width, 2), (4 * width, 4 * width, 1)]
        self.stages = nn.Sequential(
            *(
                nn.Sequential(nn.Conv2d(a, b, 3, stride, 1, bias=False), nn.GroupNorm(4, b), nn.SiLU())
                for a, b, stride in stages
            )
        )
        self.head = nn.Conv2d(4 * width, 4 + classes, kernel_size=1)
        nn.init.constant_(self.head.bias[4:], -3.0)  # most cells hold no centre

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """For each cell: the centre's place in it and the box's size; and a logit for each class."""
        cells = self.head(self.stages(images - 0.5)).permute(0, 2, 3, 1).float()
        return cells[..., :4].sigmoid(), cells[..., 4:]


def loss(model: nn.Module, batch: dict[str, Any]) -> tuple[Tensor, int]:
    """A sum and a count of boxes, so that every box weighs the same however the batch is split."""
    geometry, logits = model(batch["images"])
    boxes, grid = batch["boxes"], logits.new_tensor([logits.shape[2], logits.shape[1]])
    centres = (boxes[:, :2] * grid).clamp(max=grid - 1e-3)
    column, row = centres.long().unbind(1)
    targets = torch.zeros_like(logits)
    targets[batch["owners"], row, column, batch["labels"]] = 1
    found = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
    placed = F.l1_loss(
        geometry[batch["owners"], row, column], torch.cat([centres.frac(), boxes[:, 2:]], 1), reduction="sum"
    )
    return found + placed, len(boxes)
