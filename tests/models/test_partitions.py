"""Adapters on a split model, with a thread for each rank."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from architectures import IDS, random_adapter, with_quantized_experts

from anybit import EngineConfig
from anybit.engine.model import Model
from anybit.ir.step import Capacity
from anybit.models.partition import Partition

pytestmark = pytest.mark.filterwarnings(
    "error:.*does not call for", "ignore:.*does not name its base model"
)
KINDS = [
    {"use_rslora": True},  # on the experts and routers too
    {"target_modules": ["embed_tokens", "lm_head"], "vocabulary": 107},
    {"target_modules": ["embed_tokens", "v_proj"], "use_dora": True},
    {"target_modules": ["q_proj"], "trainable_token_indices": IDS[:4], "modules_to_save": ["mlp"]},
]


class Rank:
    """What a model uses of `Ranks`."""

    def __init__(self, partition, pieces, meeting, inboxes):
        self.partition = partition
        self.parts, self._pieces = partition.parts, pieces
        self._meeting, self._inboxes = meeting, inboxes

    def gather(self, own, whole):
        self._pieces[self.partition.part] = own
        self._meeting.wait()
        whole.copy_(torch.cat(self._pieces, 1))
        self._meeting.wait()

    def send(self, x, unused):
        self._inboxes[1 - self.partition.stage].put(x.clone())

    def receive(self, x):
        x.copy_(self._inboxes[self.partition.stage].get(timeout=60))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("partitions")
    folder, model = with_quantized_experts("mixtral", root, 2)
    for number, settings in enumerate(KINDS):
        random_adapter(model, root / str(number), **settings)
    return folder, [root / str(number) for number in range(len(KINDS))]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("split", ["parts", "stages"])
def test_two_ranks_give_one_processs_logits(split, backend, folders, use_backend):
    use_backend(backend)
    folder, adapters = folders
    shared = [None, None], threading.Barrier(2, timeout=60), [queue.Queue(), queue.Queue()]
    ranks = [Rank(Partition(**{split[:-1]: each, split: 2}), *shared) for each in (0, 1)]
    alone, *halves = (Model(folder, "cpu", adapters, each) for each in (None, *ranks))

    def logits(model):
        program = model.capture(EngineConfig(activations="float"), Capacity(64, 64, 16, 5))
        chunks = [(IDS[:12], 0, [page], 3) for page in range(5)]
        return torch.tensor(program.run(chunks, [2, 0, 1, 4, 3]))

    with ThreadPoolExecutor(2) as pool:
        first, _ = pool.map(logits, halves)
    torch.testing.assert_close(first, logits(alone), atol=0.003, rtol=0)
