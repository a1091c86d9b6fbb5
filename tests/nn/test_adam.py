import subprocess
import sys
from copy import deepcopy

import pytest
import torch

from medreport.training.optimizer import Adam

TWO_STEPS = """
import sys, torch
from medreport.training.optimizer import Adam
weight = torch.nn.Parameter(torch.ones(3))
optimiser = Adam([weight], fused=True)
for _ in range(2):
    optimiser.zero_grad()
    weight.sum().backward()
    optimiser.step()
    optimiser.load_state_dict(optimiser.state_dict())
print("torch._dynamo" in sys.modules)
"""


@pytest.mark.parametrize(("stock", "decoupled"), [(torch.optim.AdamW, True), (torch.optim.Adam, False)])
def test_it_moves_weights_as_pytorchs_does_through_a_resume(stock, decoupled):
    def trained(kind, **options):
        torch.manual_seed(0)
        layer, stored = torch.nn.Linear(5, 3), None
        for _ in range(4):
            optimiser = kind(
                layer.parameters(), lr=0.1, weight_decay=0.1, amsgrad=True, fused=True, **options
            )
            if stored:
                optimiser.load_state_dict(stored)
            optimiser.zero_grad()
            layer(torch.randn(7, 5)).square().sum().backward()
            optimiser.step()
            stored = deepcopy(optimiser.state_dict())
        return layer.state_dict(), stored["state"]

    torch.testing.assert_close(
        trained(Adam, decoupled_weight_decay=decoupled), trained(stock), rtol=0, atol=0
    )


@pytest.mark.integration
def test_it_does_not_import_the_compiler():
    assert subprocess.check_output([sys.executable, "-c", TWO_STEPS], text=True).strip() == "False"
