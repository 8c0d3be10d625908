"""MoonViT, the vision tower of Kimi-VL and Kimi K2.5. Its parameters have their published names."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, inner, self._heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
        self.norm0, self.norm1 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.wqkv, self.wo = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.ModuleDict({"fc0": nn.Linear(width, inner), "fc1": nn.Linear(inner, width)})

    def forward(self, x: Tensor, rotations: Tensor) -> Tensor:
        x = x + self.wo(self._attend(self.norm0(x), rotations))
        update: Tensor = self.mlp["fc1"](F.gelu(self.mlp["fc0"](self.norm1(x)), approximate="tanh"))
        return update.add_(x)

    def _attend(self, x: Tensor, rotations: Tensor) -> Tensor:
        *qk, v = self.wqkv(x).view(1, len(x), 3, self._heads, -1).unbind(2)
        pairs = (torch.view_as_complex(each.float().unflatten(3, (-1, 2))) for each in qk)
        q, k = (torch.view_as_real(each * rotations).flatten(3).to(x.dtype) for each in pairs)
        attended = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return attended[0].transpose(0, 1).flatten(1)


class MoonVit(nn.Module):
    """A ViT with two-dimensional RoPE that takes a still image at its own resolution."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self._config, width, patch = config, config.hidden_size, config.patch_size
        table = nn.ParameterDict({"weight": torch.empty(config.pos_emb_height, config.pos_emb_width, width)})
        blocks = nn.ModuleList(_Block(config) for _ in range(config.num_hidden_layers))
        self.patch_embed: Any = nn.ModuleDict({"proj": nn.Conv2d(3, width, patch, patch), "pos_emb": table})
        self.encoder: Any = nn.ModuleDict({"blocks": blocks, "final_layernorm": nn.LayerNorm(width)})

    def forward(self, patches: Tensor, rows: int, columns: int) -> Tensor:
        """Encodes patches in row-major order, and returns [merged groups, patches in each, features]."""
        embed, (down, across) = self.patch_embed, self._config.merge_kernel_size
        table = embed.pos_emb.weight.permute(2, 0, 1)[None]
        x = F.linear(patches.flatten(1), embed.proj.weight.flatten(1), embed.proj.bias)
        x += F.interpolate(table, (rows, columns), mode="bicubic")[0].flatten(1).T
        rotations = self._rotations(rows, columns, x.device)
        for block in self.encoder.blocks:
            x = block(x, rotations)
        normed: Tensor = self.encoder.final_layernorm(x)
        groups = normed.view(rows // down, down, columns // across, across, -1)
        return groups.transpose(1, 2).reshape(-1, down * across, x.shape[1])

    def _rotations(self, rows: int, columns: int, device: torch.device) -> Tensor:
        """Returns RoPE as unit complex numbers. Each frequency is used for the column, then for the row."""
        size = self._config.hidden_size // self._config.num_attention_heads
        index = torch.arange(rows * columns)
        frequencies = self._config.rope_parameters["rope_theta"] ** (-torch.arange(0, size, 4) / size)
        positions = torch.stack([index % columns, index // columns], 1)
        angles = (positions[:, None] * frequencies[:, None]).to(device)
        return torch.polar(torch.ones_like(angles), angles).view(len(index), 1, -1)
