"""Small models on the real engines and kernels, against the plain loop of `shardtrain verify`."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from scripts.benchmarks.common import Recipe, column
from scripts.benchmarks.gpu.bench import Bench
from scripts.benchmarks.gpu.results import Check, Status, in_a_line
from shardtrain.training.lifecycle import RunOptions, run_recipe
from shardtrain.verify.comparison import BackendCheck, Comparison, Verdict

STATUS = {
    Verdict.OK: Status.MET,
    Verdict.MISMATCH: Status.MISSED,
    Verdict.INCONCLUSIVE: Status.UNPROVEN,
    Verdict.NOT_CHECKED: Status.UNPROVEN,
}
# Adaptive optimizers magnify rounding until a comparison proves nothing. SGD keeps 16-bit cases conclusive.
SGD = {"name": "sgd", "lr": 0.05, "momentum": 0.9}
BLOCKS = {"max_preconditioner_dim": 64, "precondition_frequency": 2, "eps": 1e-6}
OPTIMIZERS = {
    "adamw": {"name": "adamw"},
    "muon": {"name": "muon"},
    "shampoo": {"name": "shampoo", "start_preconditioning_step": 2} | BLOCKS,
    "soap": {"name": "soap"} | BLOCKS,
    "demo": {"name": "demo"},
}
ODD_VOCABULARY = 50_257  # the head is padded for it, and its logits take several chunks


def small_recipe(
    bench: Bench,
    architecture: str = "gpt",
    *,
    optimizer: dict[str, Any] = SGD,
    vocabulary: int = 256,
    packed: bool = False,
    **backend: Any,
) -> Recipe:
    width, layers, seq_len, steps = (16, 1, 24, 2) if bench.toy else (128, 2, 128, 4)
    samples = 4 * bench.world.size * steps
    model: dict[str, Any] = {"name": "gpt", "args": {"dim": width, "layers": layers, "heads": 2}}
    if architecture != "gpt":
        sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": width // 2}
        model = {"architecture": architecture, "args": sizes | heads | {"tie_word_embeddings": True}}
    if architecture == "gemma2":  # small enough to matter: its cap on the logits, and its sliding window
        model["args"] |= {"final_logit_softcapping": 2.0, "sliding_window": seq_len // 8}
    return {
        "model": model,
        "data": bench.chats(samples, seq_len) if packed else bench.tokens(samples, seq_len, vocabulary),
        "batch": {"micro_batch_size": 2, "grad_accum_steps": 2},
        "backend": {"precision": "fp32"} | backend,
        "optimizer": optimizer,
        "train": {"steps": steps, "max_grad_norm": 1.0},
    }


CASES: dict[str, Callable[[Bench], Recipe]] = {
    "packed qwen3, bf16": partial(small_recipe, architecture="qwen3", packed=True, precision="bf16"),
    "chunked loss, bf16": partial(
        small_recipe, architecture="llama", vocabulary=ODD_VOCABULARY, precision="bf16"
    ),
    "chunked, capped loss": partial(small_recipe, architecture="gemma2", vocabulary=ODD_VOCABULARY),
    "packed window, bf16": partial(small_recipe, architecture="gemma2", packed=True, precision="bf16"),
    **{name: partial(small_recipe, optimizer=optimizer) for name, optimizer in OPTIMIZERS.items()},
    "fp16": partial(small_recipe, precision="fp16", loss_scale=256),
    "offload": partial(small_recipe, optimizer=OPTIMIZERS["adamw"], offload="optimizer"),
    "z-loss": lambda bench: small_recipe(bench, "llama") | {"task": {"name": "causal_lm", "z_loss": 0.01}},
    "selective, bf16": partial(
        small_recipe, architecture="qwen3", precision="bf16", activation_checkpointing="selective"
    ),
    "recomputation": partial(small_recipe, packed=True, precision="bf16", activation_checkpointing=True),
}


def on_backends(backends: Sequence[str], bench: Bench) -> Iterator[Check]:
    cases = list(CASES.items())
    if bench.toy and "ddp" not in backends:
        cases = cases[-1:]  # the others have had their turn
    for index, (name, recipe_for) in enumerate(cases):
        chosen = [backends[index % len(backends)]] if bench.toy else backends
        yield from compare(bench, name, recipe_for(bench), [[label] for label in chosen])
    if "ddp" in backends and bench.on_gpu:
        yield uses_the_variable_length_kernel(bench)


def compiled(bench: Bench) -> Iterator[Check]:
    if bench.toy:
        yield from compare(bench, "gpt", small_recipe(bench, compile="aot_eager"), [["ddp"]])
        return
    for name in ("chunked loss, bf16", "packed qwen3, bf16", "selective, bf16"):
        recipe = CASES[name](bench, compile=True)
        yield from compare(bench, name, recipe, [["ddp"], ["fsdp"], ["zero2"]])


def resumed_and_exported(bench: Bench) -> Iterator[Check]:
    for name in ["muon"] if bench.toy else ["adamw", "muon", "soap"]:
        recipe = small_recipe(bench, "qwen3", optimizer=OPTIMIZERS[name])
        moves = [["fsdp", "ddp"]] if bench.toy else [["fsdp", "ddp"], ["ddp", "zero3"], ["zero2", "fsdp"]]
        yield from compare(bench, name, recipe, moves)
    yield export_loads_in_transformers(bench)


def compare(bench: Bench, case: str, recipe: Recipe, routes: list[list[str]]) -> Iterator[Check]:
    """A route is a backend, or several that resume each other. One that raises does not stop the next."""
    comparison = None
    for route in routes:
        name = f"{case} on {', then '.join(route)}"
        try:
            comparison = comparison or Comparison(bench.plan(recipe), bench.world, recipe["train"]["steps"])
            yield as_check(name, comparison.check(*route))
        except Exception as error:
            if bench.world.size > 1:
                raise  # the other ranks may be waiting in a collective
            traceback.print_exc()
            yield Check(name, Status.FAILED, in_a_line(error))


def as_check(name: str, finding: BackendCheck) -> Check:
    if finding.gap is None or finding.allowed is None:
        return Check(name, STATUS[finding.verdict], f"{finding.verdict}; {finding.reason}")
    gap, allowed = finding.gap.movement, finding.allowed.movement
    summary = f"{finding.verdict}; off by {gap:.1e} of the weights' movement, {allowed:.1e} allowed"
    return Check(name, STATUS[finding.verdict], summary, asdict(finding.gap) | {"allowed": allowed})


def uses_the_variable_length_kernel(bench: Bench) -> Check:
    """A dense mask would pass the comparisons too."""
    plan = bench.plan(CASES["packed qwen3, bf16"](bench))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run_recipe(plan, bench.world, RunOptions(stop_after=1))
    calls = sum(event.name == "torch_attn::_varlen_attn_backward" for event in profile.events())
    status = Status.MET if calls else Status.MISSED
    return Check("variable-length kernel", status, f"{calls} backward calls in a step", {"calls": calls})


def export_loads_in_transformers(bench: Bench) -> Check:
    import transformers

    recipe = small_recipe(bench, "qwen3", name="fsdp")
    data = recipe["data"]
    workers = 0 if bench.toy else "auto"  # the one run here that loads its data as a real job does
    plan = bench.plan(recipe | {"data": data | {"eval": data["train"], "workers": workers}})
    run_recipe(plan, bench.world, RunOptions())
    bench.world.everyone.barrier()
    output_dir, device = Path(plan.recipe.output_dir), bench.world.device
    model = transformers.AutoModelForCausalLM.from_pretrained(output_dir / "final").to(device)
    ids = torch.from_numpy(np.load(data["train"]).astype(np.int64)).to(device)
    with torch.no_grad():
        logits = model(ids[:-1].view(-1, data["seq_len"])).logits
    theirs, ours = F.cross_entropy(logits.flatten(0, 1), ids[1:]).item(), column(output_dir, "eval_loss")[-1]
    status = Status.MET if abs(theirs - ours) <= 1e-4 else Status.MISSED
    summary = f"held-out loss {ours:.5f} in the run, {theirs:.5f} in transformers"
    return Check("export", status, summary, {"eval_loss": ours, "transformers_loss": theirs})
