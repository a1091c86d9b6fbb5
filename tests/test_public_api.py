"""docs/library.md lists the public names, so these tests read it."""

import pkgutil
import re
from pathlib import Path

import toys
from torch import nn

from medreport.methods.base import Parts
from medreport.methods.ratchet import Ratchet, RatchetSettings
from medreport.methods.registry import get_method, method_names
from medreport.nn.layers import Encoder
from medreport.nn.speed import Linear, speed_up
from medreport.nn.trunks import TrunkSettings

PAGE = (Path(__file__).parents[1] / "docs/library.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| `(medreport[\w.]*)` \| ([^|]+) \|", PAGE, re.MULTILINE)
NAMES = [f"{module}:{name}" for module, names in ROWS for name in re.findall(r"`([\w.]+)`", names)]


def test_every_public_name_can_be_imported():
    assert {"medreport:score", "medreport.methods.base:Method", "medreport.flows:Workspace"} <= set(NAMES)
    for name in NAMES:
        assert pkgutil.resolve_name(name) is not None


def test_the_page_lists_every_built_in_method():
    for name in method_names():
        assert f"medreport.methods.{name}:{get_method(name).__name__}" in NAMES


def test_a_users_own_layers_stay_stock():
    class Mine(Ratchet):
        def __init__(self, settings, parts):
            super().__init__(settings, parts)
            self.mine = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), Encoder(settings))

    model = speed_up(Mine(RatchetSettings(width=8, heads=2), Parts(toys.VOCABULARY, TrunkSettings())))
    assert [type(layer) for layer in model.mine[:2]] == [nn.Linear, nn.Dropout]
    assert type(model.project[0]) is type(model.mine[2].layers[0].feed_forward[0]) is Linear
