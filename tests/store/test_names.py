import shutil

import numpy as np
import pytest
from foreign import GGUF_SETTINGS, write_gguf

from anybit import AnybitError
from anybit.apps.open_model import open_folder
from anybit.cli.arguments import parse_arguments
from anybit.store.hub import HubModel, locate, split_revision
from anybit.store.resolve import resolve

NAME = "owner/model"
FILES = [
    *("m-Q4_K.gguf", "m-Q4_K_M.gguf", "m.q4_0.gguf", "m-Q4_0_4_4.gguf", "m-IQ4_XS.gguf"),
    *("m-f16.gguf", "m-BF16.gguf", "mmproj-m-f16.gguf", "m-UD-Q4_K_XL.gguf", "m-Q4_K_XL.gguf"),
    *("m-UD-IQ1_S.gguf", "small-Q2_K.gguf", "large-Q2_K.gguf", "m-Q6_K.gguf", "README.md"),
    *(f"Q8_0/m-0000{part}-of-00002.gguf" for part in (1, 2)),
    *(f"m-{tag}-0000{part}-of-00002.gguf" for part in (1, 2) for tag in ("q5_k_m", "Q6_K")),
]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("hf.co/owner/model", HubModel(NAME)),
        ("HF.co/owner/model:latest", HubModel(NAME)),
        ("hf.co/gpt2", HubModel("gpt2")),
        ("https://huggingface.co/owner/model/", HubModel(NAME)),
        ("https://www.huggingface.co/owner/model?library=transformers#usage", HubModel(NAME)),
        ("https://huggingface.co/owner/model/tree/main", HubModel(NAME)),
        ("https://huggingface.co/owner/model/tree/refs%2Fpr%2F1", HubModel(NAME, "refs/pr/1")),
        ("hf://owner/model@v1", HubModel(NAME, "v1")),
        ("huggingface.co/owner/model/blob/v1/q/a.gguf", HubModel(NAME, "v1", "q/a.gguf")),
        ("hf.co/owner/model/resolve/main/a.gguf?download=true", HubModel(NAME, None, "a.gguf")),
        ("hf.co/owner/model:a-Q4_0.gguf", HubModel(NAME, None, "a-Q4_0.gguf")),
        ("hf.co/owner/model:q4_k_m@v1", HubModel(NAME, "v1", tag="Q4_K_M")),
    ],
)
def test_a_name_may_be_an_address_or_have_a_tag(typed, meant):
    assert locate(typed) == meant
    assert split_revision(typed) == (meant.name, meant.revision)  # as an adapter records its base


def test_an_address_takes_the_flag_for_a_revision():
    given = parse_arguments(["run", "https://hf.co/owner/model?x=1", "--revision", "v1"])
    assert given.model == f"{NAME}@v1"


@pytest.mark.parametrize(
    "typed",
    ["https://example.org/a/b", "hf.co/datasets/a/b", "hf.co/a/b/blob/main/%2E%2E/c.gguf", "a:3b"],
)
def test_other_addresses_are_refused(typed):
    with pytest.raises(AnybitError, match=r"neither|no file"):
        locate(typed)


def test_a_tag_finds_its_file(own_hub):
    own_hub.push(NAME, files=dict.fromkeys(FILES, b"GGUF"))
    for tag, file in {
        "q4_k_m": "m-Q4_K_M.gguf",
        "Q4_K": "m-Q4_K.gguf",
        "Q4_0": "m.q4_0.gguf",
        "iq4_xs": "m-IQ4_XS.gguf",
        "F16": "m-f16.gguf",
        "Q4_K_XL": "m-Q4_K_XL.gguf",
        "ud-q4_k_xl": "m-UD-Q4_K_XL.gguf",
        "IQ1_S": "m-UD-IQ1_S.gguf",
        "Q8_0": "Q8_0/m-00001-of-00002.gguf",
        "Q5_K_M": "m-q5_k_m-00001-of-00002.gguf",
        "Q6_K": "m-Q6_K.gguf",
    }.items():
        assert resolve(f"{NAME}:{tag}").place == HubModel(NAME, gguf=file)
    assert not own_hub.downloads()


def test_a_tag_that_names_no_one_file_says_what_there_is(own_hub):
    own_hub.push(NAME, files=dict.fromkeys(FILES, b"GGUF"))
    own_hub.push("owner/floats", files={"config.json": b"{}"})
    for name, message in {
        f"{NAME}:Q3_K_M": "It has BF16, F16, IQ4_XS, Q2_K, Q4_0,",
        f"{NAME}:Q2_K": f"Name one: {NAME}/large-Q2_K.gguf, {NAME}/small-Q2_K.gguf",
        "owner/floats:Q4_0": "has no GGUF file. Drop :Q4_0",
        "owner/absent:Q4_0": "did not give a model",
        NAME: f"{NAME}:Q4_K_M",
    }.items():
        with pytest.raises(AnybitError, match=message):
            resolve(name)


def test_a_tag_shares_its_files_entry_and_needs_no_hub_again(anybit, own_hub, go_offline, tmp_path):
    floats = {"token_embd.weight": np.ones((8, 64), np.float32)}
    path = write_gguf(tmp_path / "a.gguf", "llama", GGUF_SETTINGS, floats)
    own_hub.push(NAME, files={"a-F32.gguf": path.read_bytes()})
    folder = open_folder(f"hf.co/{NAME}:f32")
    assert open_folder(f"{NAME}/a-F32.gguf") == folder and f"{NAME}:F32 " in anybit("list")
    go_offline()
    anybit("rm", f"{NAME}:f32")
    assert not folder.exists() and open_folder(f"{NAME}:F32") == folder  # from the download
    shutil.rmtree(tmp_path / "hub")
    assert open_folder(f"{NAME}:F32") == folder
