import torch

import pyccr
from benchmarks import peers
from benchmarks.cases import over


@over((64, 3, 32, 32), (64, 3, 64, 64), (64, 3, 128, 128))
def test_l2_consistency(compare, device, images):
    a, b = (images.make(device).requires_grad_() for _ in range(2))
    others = {"usual": peers.usual_l2, "best eager": peers.best_l2, "compile": torch.compile(peers.best_l2)}
    compare(
        "l2_consistency, with backward",
        peers.with_backward(pyccr.ops.l2_consistency, a, b),
        {name: peers.with_backward(peer, a, b) for name, peer in others.items()},
        target=1.5,
        moved_bytes=6 * a.nbytes,
    )
