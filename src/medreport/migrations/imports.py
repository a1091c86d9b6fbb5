"""Leads the imports in a user's stored code to today's modules."""

import re
from collections.abc import Iterable

from medreport.fingerprint import PACKAGE

# Users' methods import these modules, whose content now lies in others under the same names.
_MOVED_MODULES = {
    b"data.samples": b"data.loader",
    b"nn.dropout": b"nn.speed",
    b"nn.fused": b"nn.speed",
    b"nn.linear": b"nn.speed",
}


def update_imports(source: bytes) -> bytes:
    """Returns Python code in which each moved module of medreport has its new name."""
    for old, new in _MOVED_MODULES.items():
        source = re.sub(rb"\bmedreport\.%b\b" % re.escape(old), b"medreport." + new, source)
    return source


def missing_import_advice(module: str, names: Iterable[str]) -> str:
    """Says where `names` are defined today, for a failed `from MODULE import NAMES` of medreport's."""
    sentences = []
    for name in names:
        definition = re.compile(
            rf"^(?:class|def) {re.escape(name)}\b|^{re.escape(name)}\b.* = ", re.MULTILINE
        )
        homes = [
            ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
            for file in sorted(PACKAGE.rglob("*.py"))
            if definition.search(file.read_text(encoding="utf-8"))
        ]
        if not homes:
            sentences.append(f"{name} has been renamed or removed.")
        elif module not in homes:
            sentences.append(f"{name} is now in {' or '.join(homes)}.")
    return " ".join(
        [*sentences, "Correct the import. docs/library.md lists the names that stay where they are."]
    )
