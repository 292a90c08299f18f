"""A small byte-level transformer and its text, shared by the examples."""

import sys
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONTEXT = 64
TEXT = "\n\n".join(topics.values())  # Python's language reference, which ships with Python.
# AdamW's options for bf16 weights, by the bytes a parameter of weights, gradients and state.
MEMORY_MODES: dict[int, dict] = {
    14: {"master_weights": True},
    10: {"master_weights": True, "state_bits": 16},
    8: {"master_weights": True, "state_bits": 8},
    6: {"state_bits": 8},
}


def encode(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).long()


_BYTES = encode(TEXT)


class Transformer(nn.Module):
    def __init__(self, width: int = 128, layers: int = 3) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, window: Tensor) -> Tensor:
        """The loss of predicting each byte of the window from those before it."""
        hidden = self.tokens(window[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, hidden.device, hidden.dtype)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).float().flatten(0, 1), window[:, 1:].flatten())


def new_model(dtype: torch.dtype = torch.float32) -> Transformer:
    torch.manual_seed(0)
    return Transformer().to(DEVICE, dtype)


def call_in_fp32_on_cpu(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Most CPUs are very slow at bf16 products. A bf16 model's weights and gradients stay bf16."""
    weights = {name: param.float() if param.is_cpu else param for name, param in model.named_parameters()}
    return torch.func.functional_call(model, weights, args, kwargs)


def batch(step: int, size: int = 16, text: Tensor = _BYTES) -> Tensor:
    """The same windows for the same step, so that runs can be compared and resumed."""
    starts = torch.randint(len(text) - CONTEXT, (size, 1), generator=torch.Generator().manual_seed(step))
    return text[starts + torch.arange(CONTEXT + 1)].to(DEVICE)


def show_progress(done: int, total: int, note: str) -> None:
    live = sys.stderr.isatty()
    if live or done == total or done % max(1, total // 10) == 0:
        bar = ("#" * (30 * done // total)).ljust(30)
        print(f"[{bar}] {done}/{total}  {note}", end="\r" if live and done < total else "\n", file=sys.stderr)
