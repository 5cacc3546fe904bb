import json
import os
import shutil
from pathlib import Path

import pytest
from architectures import random_adapter
from foreign import GGUF_SETTINGS, gptq_model, write_gguf
from huggingface_hub import hf_hub_download, snapshot_download
from transformers import AutoModelForCausalLM
from transformers.utils import cached_file

from anybit import AnybitError
from anybit.apps.open_model import open_folder, open_model
from anybit.checkpoint.tensors import weight_files
from anybit.cli.arguments import parse_arguments
from anybit.cli.commands import CACHE_COMMANDS, COMMANDS
from anybit.store.resolve import resolve

NAME = "owner/model"


def shards(*names):
    index = {"weight_map": {f"key{number}": name for number, name in enumerate(names)}}
    files = {"config.json": b"{}", "model.safetensors.index.json": json.dumps(index).encode()}
    return files | {name: name.encode() for name in names}


def listing(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def _adapter(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    random_adapter(AutoModelForCausalLM.from_pretrained(tiny_llama), folder)
    return folder


@pytest.fixture
def adapter_for(_adapter, tmp_path):
    def make(base, **changes):
        folder = shutil.copytree(_adapter, tmp_path / "adapter", dirs_exist_ok=True)
        settings = json.loads((folder / "adapter_config.json").read_text())
        settings |= {"base_model_name_or_path": base and str(base), **changes}
        (folder / "adapter_config.json").write_text(json.dumps(settings))
        return folder

    return make


@pytest.mark.parametrize("name", ["", "./absent", "/a/b/c", "two words", "me@host:model/a/b"])
def test_what_cannot_be_a_model_is_refused_without_the_network(name, own_hub):
    with pytest.raises(AnybitError, match=r"neither|no branch"):
        resolve(name)
    assert not own_hub.requests


def test_a_hub_name_gives_the_folder_that_transformers_reads(hub):
    hub(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert resolve(name).fetch() == Path(cached_file(name, "config.json")).parent


def test_the_kind_is_decided_before_any_weights_are_fetched(own_hub):
    for kind, method in (("float", None), ("anybit", "anybit"), ("foreign", "awq")):
        config = json.dumps({"quantization_config": method and {"quant_method": method}}).encode()
        own_hub.push(f"owner/{kind}", files={"config.json": config, "model.safetensors": b"0"})
        assert resolve(f"owner/{kind}").kind == kind
    own_hub.push("owner/gguf-only", files={"a.gguf": b"GGUF"})
    assert resolve("owner/gguf-only/a.gguf").kind == "gguf"
    with pytest.raises(AnybitError, match=r"no config\.json.*owner/gguf-only/NAME\.gguf"):
        resolve("owner/gguf-only")
    assert own_hub.downloads() == {"config.json"}


def test_all_that_a_model_needs_is_fetched_and_no_more(own_hub):
    needed = shards("weights[1].safetensors", "part-b.safetensors")
    needed["modules.json"] = b'[{"path": ""}, {"path": "1_Pooling"}]'
    more = "1_Pooling/config.json", "additional_chat_templates/a.jinja", "README.md", "License.txt"
    needed |= {name: name.encode() for name in more}
    others = "consolidated.safetensors", "pytorch_model.bin", "onnx/config.json", "train.json"
    own_hub.push(NAME, files=needed | {name: name.encode() for name in others})
    assert listing(resolve(NAME).fetch()) == needed.keys()


@pytest.mark.parametrize("outage", ["offline", "refusing"])
def test_what_transformers_cached_opens_without_the_hub(own_hub, go_offline, outage):
    files = shards("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
    own_hub.push(NAME, files=files | {"LICENSE": b"MIT", "merges.txt": b"never fetched"})
    hf_hub_download(NAME, "config.json")
    snapshot_download(NAME, allow_patterns=list(files))
    go_offline() if outage == "offline" else own_hub.tokens.update({NAME: "expired"})
    own_hub.requests.clear()
    folder = resolve(NAME).fetch()
    assert len(weight_files(folder)) == 2 and len(own_hub.requests) <= 1
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(AnybitError, match=r"network|gated"):
        resolve(NAME).fetch()


def test_autogptqs_default_name_is_read(own_hub, tiny_llama, tmp_path):
    folder, _ = gptq_model(tiny_llama, tmp_path / "gptq")
    expected = (open_folder(str(folder)) / "model.safetensors").read_bytes()
    entry = json.loads((folder / "config.json").read_text())["quantization_config"]
    name = f"gptq_model-4bit-{entry['group_size']}g.safetensors"
    (folder / "model.safetensors").rename(folder / name)
    own_hub.push(NAME, folder)
    for model in (str(folder), NAME):
        assert (open_folder(model) / "model.safetensors").read_bytes() == expected


@pytest.mark.parametrize("code", ["GatedRepo", ""])
def test_a_gated_model_says_where_to_ask_for_access(own_hub, code):
    own_hub.refusal = code
    own_hub.push(NAME, files={"config.json": b"{}"})
    own_hub.tokens[NAME] = "secret"
    with pytest.raises(AnybitError, match=f"Ask for access at {own_hub.url}/{NAME}.*hf auth login"):
        resolve(NAME)


def test_a_revision_is_a_branch_or_a_commit_of_a_hub_model(own_hub, tiny_llama):
    first = own_hub.push(NAME, files={"config.json": b'{"n": 1}'})
    own_hub.push(NAME, files={"config.json": b'{"n": 2}'})
    own_hub.push(NAME, files={"config.json": b'{"n": 3}'}, branch="refs/pr/1")
    for end, number in ((f"@{first}", 1), ("", 2), ("@main", 2), ("@refs/pr/1", 3)):
        assert json.loads((resolve(NAME + end).path / "config.json").read_text()) == {"n": number}
    for model, message in (
        (f"{NAME}@absent", "has no revision 'absent'"),
        (f"{NAME}@../../x", "no branch, tag or commit"),
        (f"{NAME}@", "no branch, tag or commit"),
        (f"{tiny_llama}@v1", "only the Hub has revisions"),
    ):
        with pytest.raises(AnybitError, match=message):
            resolve(model)


@pytest.mark.parametrize("command", [each for each in COMMANDS if each not in CACHE_COMMANDS])
def test_every_command_takes_a_revision(command):
    needed = {
        "quantize": ["-o", "out"],
        "convert": ["-o", "out"],
        "finetune": ["--data", "a", "-o", "out"],
        "merge": ["adapter", "-o", "out"],
        "eval": ["--text", "a"],
        "diff": ["owner/other"],
    }
    given = parse_arguments([command, NAME, *needed.get(command, ()), "--revision", "v2"])
    assert f"{NAME}@v2" in vars(given).values()


def test_a_gguf_file_is_found_on_the_hub_or_without_its_suffix(own_hub, tmp_path):
    path = write_gguf(tmp_path / "sha256-00", "llama", GGUF_SETTINGS, {})
    assert resolve(str(path)).kind == "gguf"
    parts = {f"q4/a-0000{n}-of-00002.gguf": b"GGUF%d" % n for n in (1, 2)}
    own_hub.push(NAME, files=parts | {"q8.gguf": b"GGUF"})
    assert resolve(f"{NAME}/q4/a-00002-of-00002.gguf").path.read_bytes() == b"GGUF1"
    assert own_hub.downloads() == parts.keys()
    for absent in (str(tmp_path / "b.gguf"), f"{NAME}/b.gguf"):
        with pytest.raises(AnybitError, match="There is no file"):
            open_folder(absent)


def test_an_adapter_finds_its_base(adapter_for, tiny_llama, tmp_path):
    opened = open_model(str(adapter := adapter_for(tiny_llama)))
    assert (opened.folder, opened.adapter) == (tiny_llama, adapter)
    shutil.copy(tiny_llama / "config.json", adapter)  # as trainers leave it
    base = shutil.copytree(tiny_llama, tmp_path / "base")
    assert resolve(str(adapter_for(os.path.join(".", "base")))).path == base
    with pytest.raises(AnybitError, match=r"is an adapter.*anybit merge"):
        open_folder(str(adapter))
    for lost in (None, tmp_path / "moved"):
        with pytest.raises(AnybitError, match=r"base model of the adapter.*MODEL --adapter"):
            resolve(str(adapter_for(lost)))


def test_an_adapter_on_the_hub_finds_its_base_at_its_revision(own_hub, adapter_for, go_offline):
    commit = own_hub.push(NAME, files={"config.json": b"{}"}, branch="v1")
    own_hub.push(NAME, files={"config.json": b"{ }"})
    own_hub.push("owner/lora", adapter_for(NAME, revision="v1"))
    for _ in ("online", "offline"):
        resolved = resolve("owner/lora")
        assert resolved.path.name == commit
        assert (resolved.adapter / "adapter_model.safetensors").exists()
        go_offline()


def test_a_model_keeps_the_adapter_beside_its_weights(adapter_for, tiny_llama, tmp_path):
    folder, _ = gptq_model(tiny_llama, tmp_path / "gptq")
    shutil.copytree(adapter := adapter_for("owner/elsewhere"), folder, dirs_exist_ok=True)
    opened, name = open_model(str(folder)), "adapter_model.safetensors"
    assert opened.adapter is None
    assert (opened.folder / name).read_bytes() == (adapter / name).read_bytes()
