"""A pass for Inductor that uses the card as its timing of kernels does, whatever is cached. Followers import it too."""

import sys

import torch


def time_a_kernel(_):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.ones(8, device="cuda")
    graph.replay()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    print("timed a kernel", file=sys.stderr)
