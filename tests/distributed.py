"""Two real gloo processes on loopback."""

import datetime
import os

import torch
import torch.distributed as dist


def _main(rank, function, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)  # ranks that disagree about a collective fail rather than hang
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=2, timeout=timeout)
    function(rank)
    dist.barrier()
    os._exit(0)  # gloo's threads sometimes abort the interpreter while it shuts down


def run_on_two_ranks(function, tmp_path):
    """Calls a module-level function(rank) in each process, and raises whatever either raises."""
    torch.multiprocessing.spawn(_main, (function, tmp_path / "rendezvous"), nprocs=2)
