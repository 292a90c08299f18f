"""Models that need no download, for timing whole training steps."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

Loss = Callable[[nn.Module], Tensor]
CONTEXT, MAX_BATCH = 64, 4096
_VOCABULARY, _HEAD_WIDTH, _RANK = 256, 64, 8


class LoraLinear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.lora_down = nn.Linear(inputs, _RANK, bias=False)
        self.lora_up = nn.Linear(_RANK, outputs, bias=False)
        nn.init.zeros_(self.lora_up.weight)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) + self.lora_up(self.lora_down(input))


class Block(nn.Module):
    def __init__(self, width: int, linear: type[nn.Linear]) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), linear(width, 3 * width))
        self.merge = linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), linear(width, 4 * width), nn.GELU(), linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.attend(hidden).unflatten(-1, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.merge(heads.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int, lora: bool = False) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_VOCABULARY, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, LoraLinear if lora else nn.Linear) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, _VOCABULARY))
        for name, param in self.named_parameters():
            param.requires_grad_(not lora or "lora" in name)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(tokens) + self.positions.weight))


# How to make each, and the sequences in its batch. In `large`, weights and state outweigh activations.
MODELS: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "transformer": (partial(Transformer, 256, 4), 4),
    "lora": (partial(Transformer, 256, 4, lora=True), 4),
    "large": (partial(Transformer, 768, 12), 1),
}


def shipped_model(name: str, device: torch.device, batch: int | None = None) -> tuple[nn.Module, Loss]:
    if name not in MODELS:
        raise ValueError(f"Unknown model {name!r}: use one of {', '.join(MODELS)}, or --model with --loss")
    make, usual_batch = MODELS[name]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model, text = make(), torch.randint(_VOCABULARY, (batch or usual_batch, CONTEXT + 1)).to(device)

    def loss(model: nn.Module) -> Tensor:
        return functional.cross_entropy(model(text[:, :-1]).float().flatten(0, 1), text[:, 1:].flatten())

    return model.to(device), loss
