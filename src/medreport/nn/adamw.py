"""PyTorch's AdamW, without the wrappers that import its compiler: two seconds of every training stage."""

from inspect import unwrap

import torch

_Stock = torch.optim.AdamW


class AdamW(_Stock):
    """The wrappers matter only to an optimiser that is itself compiled or differentiated."""

    add_param_group = unwrap(_Stock.add_param_group)
    zero_grad = unwrap(_Stock.zero_grad)
    state_dict = unwrap(_Stock.state_dict)
    load_state_dict = unwrap(_Stock.load_state_dict)
    step = torch.no_grad()(unwrap(_Stock.step))
