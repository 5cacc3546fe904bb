"""KL divergence, perplexity and top-1 agreement, for anybit and its peers, by one scorer.

Usage: python benchmarks/accuracy.py WIKITEXT LLAMA_CPP OUT [--model NAME] [--methods M ...]

WIKITEXT holds WikiText-2's test.txt, which is scored, and valid.txt, which gives llama.cpp its
importance matrix. LLAMA_CPP is as for llama_cpp.py, with llama-imatrix built too. The peers need
`pip install auto-round bitsandbytes gguf hqq`. OUT keeps each model and its scores, so that a
later run adds only what is missing, and gets the table and the plot.

A method is nf4, hqq, autoround3, autoround4, a llama.cpp type, or EFFORT:WHAT. WHAT is a format, a
number of bits, a size such as 865MB, or a llama.cpp type whose file's size is the budget.
`gguf:TYPE` is our own GGUF file at effort balanced, no larger than llama.cpp's of that type, and
`gguf-fast:TYPE` and `gguf-best:TYPE` are the same at the other efforts.
`mlx4` is what `mlx_lm.convert` makes at 4 bits, and likewise for its other widths. `mlx:mlx4` is
our own folder for MLX, no larger than that. Both need `pip install mlx-lm 'mlx[cpu]'`.

`--questions FILE` also scores multiple choice, as multiple_choice.py describes.
"""

import argparse
import json
import statistics
import sysconfig
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import peers
import torch
from multiple_choice import right_answers
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig

from anybit import QuantConfig
from anybit.data.files import read_text
from anybit.formats import FORMATS
from anybit.integrations.exports.run import open_export, quantize_for
from anybit.integrations.transformers.models import load_model
from anybit.integrations.transformers.quantize import quantize_to_folder
from anybit.integrations.transformers.tokenizer import load_tokenizer
from anybit.measure.accuracy import logits_of, score
from anybit.measure.chart import Series, divergence_chart
from anybit.quantization.workspace import Workspace
from anybit.store.resolve import resolve

CODE_MODULES = (
    "argparse",
    "calendar",
    "difflib",
    "fractions",
    "logging/__init__",
    "pathlib",
    "statistics",
    "tarfile",
)
RIVALS = ("IQ4_XS", "Q4_K_M")
METHODS = (
    *("nf4", "hqq", *peers.GGUF_TYPES, "fast:any4", "balanced:any4"),
    *(f"{effort}:{rival}" for effort in ("fast", "balanced", "best") for rival in RIVALS),
    *(f"balanced:{bits}" for bits in (2.5, 3, 3.5, 4, 4.5)),
    *(f"gguf:{kind}" for kind in ("Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_M")),
)


class OneDnnProducts(TorchFunctionMode):
    """The same fp32 products, which oneDNN does in two thirds of MKL's time on AMD's CPUs."""

    def __torch_function__(self, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear and torch.backends.mkldnn.is_available():
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return function(*args, **kwargs or {})


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.folder = arguments, resolve(arguments.model).fetch()
        self.out = arguments.out / Path(arguments.model).name
        self.out.mkdir(parents=True, exist_ok=True)
        self.tokenizer = load_tokenizer(str(self.folder), AutoConfig.from_pretrained(self.folder))
        # A GGUF file holds the config and the vocabulary, so the others are charged for theirs.
        self.side_bytes = sum(
            (self.folder / name).stat().st_size for name in ("config.json", "tokenizer.json")
        )

    def gguf(self, kind: str) -> Path:
        given = self.arguments
        return peers.gguf_file(given.llama_cpp, given.model, kind, given.wikitext / "valid.txt")

    def mlx(self, kind: str) -> Path:
        return peers.mlx_folder(self.folder, self.path(kind), peers.MLX_KINDS[kind])

    def quantize(self, method: str, workspace: Workspace) -> None:
        if self.path(method).exists():
            return
        effort, _, what = method.partition(":")
        if effort.startswith("gguf"):
            settings = {"effort": effort[5:] or "balanced", "size": self.gguf(what).stat().st_size}
            export = open_export("gguf", self.path(method), False, settings)
            write = partial(quantize_for, str(self.folder), export)
        elif effort.startswith("mlx"):
            # Our config.json is longer, by an entry for each layer with a width of its own.
            spare = 2**10 * AutoConfig.from_pretrained(self.folder).num_hidden_layers
            size = peers.mlx_bytes(self.mlx(what)) - spare
            settings = {"effort": effort[4:] or "balanced", "size": size}
            export = open_export("mlx", self.path(method), False, settings)
            write = partial(quantize_for, str(self.folder), export)
        else:
            config = self.config(effort, what)
            write = partial(quantize_to_folder, str(self.folder), self.path(method), config)
        start = time.monotonic()
        write(workspace=workspace)
        print(f"{method} took {time.monotonic() - start:.0f} s beyond what earlier ones shared")

    def config(self, effort: str, what: str) -> QuantConfig:
        if what in FORMATS:
            config = QuantConfig(what, effort=effort)
        elif what in peers.GGUF_TYPES:
            config = QuantConfig(
                size=self.gguf(what).stat().st_size - self.side_bytes, effort=effort
            )
        elif what.endswith("MB"):
            config = QuantConfig(
                size=round(float(what[:-2]) * 1e6) - self.side_bytes, effort=effort
            )
        else:
            config = QuantConfig(bits=float(what), effort=effort)
        return config

    def path(self, method: str, suffix: str = "") -> Path:
        suffix = suffix or ".gguf" * method.startswith("gguf")
        return self.out / (method.replace(":", "-") + suffix)

    def load(self, method: str) -> tuple[Any, int]:
        """With float weights and activations, and the bytes of its file."""
        model = load_model(self.folder)
        if method in peers.GGUF_TYPES:
            return model, peers.apply_gguf(model, self.gguf(method))
        if method.startswith("gguf"):
            return model, peers.apply_gguf(model, self.path(method))
        if method.startswith("mlx"):
            folder = self.mlx(method) if method in peers.MLX_KINDS else self.path(method)
            tokenizer_bytes = (self.folder / "tokenizer.json").stat().st_size
            return model, peers.apply_mlx(model, folder) + tokenizer_bytes
        if method in ("nf4", "hqq"):
            apply = peers.apply_hqq if method == "hqq" else peers.apply_bitsandbytes_nf4
            return model, apply(model) + self.side_bytes
        if bits := peers.AUTO_ROUND.get(method):
            text = read_text(self.arguments.wikitext / "valid.txt")
            with torch.enable_grad():
                size = peers.apply_auto_round(model, self.tokenizer, text, bits)
            return model, size + self.side_bytes
        for name, weight in load_model(self.path(method)).named_parameters():
            model.get_parameter(name).data = (
                weight.dequantize() if weight.dim() == 2 else weight.data
            )
        return model, (self.path(method) / "model.safetensors").stat().st_size + self.side_bytes

    def references(self) -> dict[str, dict[torch.Tensor, torch.Tensor]]:
        """For each text, the original's logits for each window."""
        path = self.path(f"original-{self.arguments.windows}", ".pt")
        if not path.exists():
            original, tokenizer = load_model(self.folder), self.tokenizer
            prose = tokenizer.encode(read_text(self.arguments.wikitext / "test.txt"), verbose=False)
            library = Path(sysconfig.get_path("stdlib"))
            code = [
                tokenizer.encode(read_text(library / f"{name}.py"), verbose=False)
                for name in CODE_MODULES
            ]
            texts = {
                "prose": list(torch.tensor(prose).split(512)[: self.arguments.windows]),
                # From the middle, since a module opens with prose.
                "code": [torch.tensor(ids[len(ids) // 2 :][:512]) for ids in code],
            }
            logits = logits_of(original)
            with OneDnnProducts():
                found = {name: {ids: logits(ids) for ids in own} for name, own in texts.items()}
            torch.save(found, path)
        return torch.load(path, mmap=True)

    def result(self, method: str) -> dict[str, Any]:
        path = self.path(method, f"-{self.arguments.windows}.json")
        if not path.exists():
            references = self.references()
            model, size = self.load(method)
            result = {"bytes": size, "bits": 8 * size / model.num_parameters()}
            with OneDnnProducts():
                for name, wanted in references.items():
                    result[name] = asdict(score(list(wanted), logits_of(model), wanted.get))
            path.write_text(json.dumps(result))
        return json.loads(path.read_text())

    def share_right(self, method: str) -> float:
        path = self.path(method, f"-answers-{self.arguments.limit}.txt")
        if not path.exists():
            model = load_model(self.folder) if method == "original" else self.load(method)[0]
            lines = read_text(self.arguments.questions).splitlines()[: self.arguments.limit]
            with OneDnnProducts():
                marks = right_answers(model, self.tokenizer, list(map(json.loads, lines)))
            path.write_text("".join(str(int(each)) for each in marks))
        return statistics.mean(map(int, path.read_text()))


def table(results: dict[str, Any]) -> str:
    rows = [
        [
            "method",
            "MB",
            "bits",
            "prose: KL",
            "top-1",
            "perplexity",
            "code: KL",
            "top-1",
            "perplexity",
            "KL over the rival's",
        ]
    ]
    rows.append(["---"] * len(rows[0]))
    for method, result in results.items():
        row = [method, f"{result['bytes'] / 1e6:.1f}", f"{result['bits']:.2f}"]
        texts = [result["prose"], result["code"]]
        for each in texts:
            row += [
                f"{each['kl_divergence']:.4f}",
                f"{each['top1_agreement']:.1%}",
                f"{each['perplexity']:.2f}",
            ]
        rival = results.get(method.partition(":")[2])
        ratios = (
            result[name]["kl_divergence"] / rival[name]["kl_divergence"]
            for name in ("prose", "code")
            if rival
        )
        rows.append([*row, ", ".join(f"{each:.2f}" for each in ratios)])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    originals = " and ".join(f"{each['reference_perplexity']:.2f}" for each in texts)
    return "\n".join(lines) + f"\n\nThe original's perplexities are {originals}.\n"


def plot(results: dict[str, Any], model: str) -> str:
    points: dict[str, list[tuple[float, float, str]]] = {}
    for method, result in results.items():
        effort, _, what = method.partition(":")
        family = (
            f"anybit, {effort}"
            if what
            else "llama.cpp"
            if method in peers.GGUF_TYPES
            else "other peers"
        )
        if what not in FORMATS:  # ours are shown mixed
            label = "" if what else method.upper()
            points.setdefault(family, []).append(
                (result["bytes"] / 1e6, result["prose"]["kl_divergence"], label)
            )
    series = [
        Series(name, own, is_joined=name.startswith("anybit")) for name, own in points.items()
    ]
    return divergence_chart(series, f"{model}: KL divergence on prose against size")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name in ("wikitext", "llama_cpp", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=16, help="of prose; code has 8")
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--questions", type=Path, metavar="FILE")
    parser.add_argument("--limit", type=int, default=570, help="of questions")
    arguments = parser.parse_args()

    bench, results = Bench(arguments), {}
    with Workspace() as workspace:
        for method in arguments.methods:
            if ":" in method:
                bench.quantize(method, workspace)
            results[method] = bench.result(method)
    (bench.out / "accuracy.md").write_text(table(results))
    (bench.out / "accuracy.svg").write_text(plot(results, Path(arguments.model).name))
    print(table(results))
    for method in ("original", *results) if arguments.questions else ():
        print(f"{method}: {bench.share_right(method):.1%} of the questions right")


if __name__ == "__main__":
    main()
