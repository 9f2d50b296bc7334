"""The first ground rule of `Owner`: only its own methods change its fields."""

import ast
import re

from tests.support import ROOT


def assignments_to_an_owner(source):
    return [
        ast.unparse(node)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and re.search(r"(\b|_)owner$|^owner_of\(", ast.unparse(node.value))
    ]


def test_no_other_module_assigns_to_a_field_of_an_owner():
    wrong = "self._owner.kind = owner_of(attempt).result = 1"
    assert assignments_to_an_owner(wrong) == ["self._owner.kind", "owner_of(attempt).result"]
    for path in (ROOT / "src").rglob("*.py"):
        assert not assignments_to_an_owner(path.read_text(encoding="utf-8")), path
