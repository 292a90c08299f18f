"""`torch.compile` around a step is correct, and a scheduler makes it compile nothing more."""

import pytest
import torch
from support import assert_agrees
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True], ids=["step", "training-step"])
@pytest.mark.parametrize("tensor_lr", [False, True])
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_compiled(impl, name, whole, tensor_lr):
    def story(side):
        torch.compiler.reset()
        # A backend that goes through AOTAutograd, which is where floats get compiled in.
        counter, compilations = CompileCounterWithBackend("aot_eager"), []
        model = nn.Linear(3, 2).to(side.device)
        optimizer = side.make(
            name, model.parameters(), lr=torch.tensor(0.1) if tensor_lr and not side.is_truth else 0.1
        )
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)

        def compiled(function, wanted):
            return torch.compile(function, backend=counter) if wanted and not side.is_truth else function

        step = compiled(lambda: optimizer.step(), not whole)

        def training_step(inputs):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            step()

        for _ in range(6):
            compiled(training_step, whole)(side.randn(4, 3))
            scheduler.step()
            compilations.append(counter.frame_count)
        assert compilations[-1] == compilations[0]
        assert side.is_truth or not whole or compilations[0] > 0
        return list(model.parameters())

    assert_agrees(impl, story)
