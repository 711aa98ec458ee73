"""Reads what the examples write."""

import re

import torch


def table(path):
    """{first cell: {heading: cell}}"""
    lines = [line for line in path.read_text(encoding="utf-8").splitlines() if line.startswith("|")]
    headings, _, *rows = ([cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines)
    return {row[0]: dict(zip(headings, row, strict=True)) for row in rows}


def checkpoints(out):
    """{run: (its log, its state)}"""
    saved = {path.parent.name: torch.load(path) for path in out.glob("training/*/checkpoint.pt")}
    return {name: (progress["log"], state) for name, (progress, state) in saved.items()}


def assert_same_bits(first, second):
    leaves = [torch.utils._pytree.tree_leaves_with_path(tree) for tree in (first, second)]
    first, second = map(dict, leaves)
    assert first.keys() == second.keys() and first
    for path, value in first.items():
        assert torch.equal(value, second[path]) if torch.is_tensor(value) else value == second[path], path
