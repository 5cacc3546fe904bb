"""The fastest Viterbi's search that a device has."""

import torch

from anybit.backends import registry
from anybit.backends.dispatch import backend_for
from anybit.formats import viterbi


def search_for(device: torch.device) -> viterbi.Search:
    if device.type == "cpu" and not registry.load("cpu").problem:
        from anybit.backends.cpu.viterbi import search_path

        return search_path
    if backend_for(device).names["trellis4"] == "triton":
        from anybit.backends.triton import viterbi as on_gpu

        return on_gpu.search_path
    return viterbi.search_path
