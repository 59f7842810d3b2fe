"""The `contrastive` task, held to sentence-transformers."""

import json
import random
import shutil
import string

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from shardtrain.checkpoint.export.weights import Export
from shardtrain.checkpoint.folder import locate_checkpoint
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.data.preview import previews
from shardtrain.errors import UserError
from shardtrain.hf.sentence import POOLINGS, pooled
from shardtrain.tasks import contrastive
from shardtrain.training.inputs import open_task
from shardtrain.verify.comparison import Comparison, Verdict
from tests.support.oracle import assert_matches, in_batches, train
from tests.support.ranks import BACKENDS, recipe, train_all, write_recipe

transformers = pytest.importorskip("transformers")
st = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
losses = pytest.importorskip("sentence_transformers.sentence_transformer.losses")

SIZE = 8


def made_up_pairs(count, seed):
    """With no negative, one or two. A positive shares a word with its anchor."""
    chance = random.Random(seed)

    def text(*first):
        return " ".join([*first, *chance.choices(string.ascii_lowercase, k=chance.randint(1, 6))])

    words = chance.choices(string.ascii_lowercase, k=count)
    return [
        {"anchor": text(word), "positive": text(word), "negatives": [text() for _ in range(index % 5 // 2)]}
        for index, word in enumerate(words)
    ]


TRAIN, HELD_OUT = made_up_pairs(19, 0), made_up_pairs(11, 1)
TEXTS = [pair["anchor"] for pair in HELD_OUT]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A recipe for a tiny model that sentence-transformers saved, with a pooling that is not the default."""
    folder = tmp_path_factory.mktemp("contrastive")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    sizes = {"hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2}
    plain = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(tokens), max_position_embeddings=16, **sizes, **plain)
    transformers.BertModel(config).save_pretrained(folder / "bert")
    transformers.BertTokenizer({token: i for i, token in enumerate(tokens)}).save_pretrained(folder / "bert")
    parts = [modules.Transformer(str(folder / "bert")), modules.Pooling(12, ("mean", "cls"))]
    st.SentenceTransformer(modules=parts, device="cpu").save(str(folder / "model"), create_model_card=False)
    for name, pairs in {"train": TRAIN, "eval": HELD_OUT}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    files = {name: str(folder / f"{name}.jsonl") for name in ("train", "eval")}
    return {
        "model": {"hf": str(folder / "model")},
        "task": {"name": "contrastive", "scale": 10},
        "data": {"format": "pairs", "seq_len": 16, "shuffle": False, "cache_dir": str(folder / "c")} | files,
        "batch": {"train_batch_size": SIZE, "micro_batch_size": 2, "uneven": True},
        "optimizer": {"name": "sgd", "lr": 0.1},
        "train": {"steps": 4, "max_grad_norm": 1.0},
    }


def load(folder):
    return st.SentenceTransformer(str(folder), device="cpu")


def their_loss(model, pairs):
    """And the accuracy. Their loss takes columns of one length, so the negatives join the positives'."""
    found = [pair["positive"] for pair in pairs] + [text for pair in pairs for text in pair["negatives"]]
    anchors, candidates = (
        model(model.preprocess(texts))["sentence_embedding"]
        for texts in ([p["anchor"] for p in pairs], found)
    )
    scores = 10 * st.util.cos_sim(anchors, candidates)
    hits = sum(found[best] == found[index] for index, best in enumerate(scores.argmax(1)))
    return F.cross_entropy(scores, torch.arange(len(pairs))), hits / len(pairs)


def held_out_loss(model):
    runs = HELD_OUT[:SIZE], HELD_OUT[SIZE:]
    return sum(len(run) * their_loss(model, run)[0].item() for run in runs) / len(HELD_OUT)


@pytest.fixture(scope="module")
def oracle(base):
    optimizer = torch.optim.SGD((model := load(base["model"]["hf"])).parameters(), lr=0.1)
    expected = train(
        model, optimizer, in_batches(TRAIN, SIZE), 4, lambda pairs: their_loss(model, pairs)[0], 1.0
    )
    expected.weights, expected.eval_loss = model[0].auto_model.state_dict(), held_out_loss(model)
    return expected, model


@pytest.fixture(scope="module")
def runs(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    cases = {label: recipe(base, backend=BACKENDS[label]) for label in ("ddp", "fsdp", "zero3")}
    cases["stopped"] = cases["fsdp"] | {"output_dir": str(folder / "resumed"), "options": {"stop_after": 2}}
    cases["resumed"] = recipe(base, backend=BACKENDS["zero2"], batch={"micro_batch_size": 4})
    return train_all(folder, 2, cases)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "zero3", "resumed"])
def test_matches_one_pass_of_sentence_transformers_over_the_global_batch(runs, oracle, layout):
    expected, model = oracle
    assert_matches(runs[layout], expected)
    assert runs[layout].column("eval_accuracy") == pytest.approx([their_loss(model, HELD_OUT)[1]])
    torch.testing.assert_close(load(runs[layout].folder / "final").encode(TEXTS), model.encode(TEXTS))


@pytest.mark.parametrize("scores_in_a_chunk", [2**24, 30])
def test_the_loss_and_its_gradient_are_those_of_multiple_negatives_ranking(monkeypatch, scores_in_a_chunk):
    monkeypatch.setattr(contrastive, "SCORES_IN_A_CHUNK", scores_in_a_chunk)
    columns = torch.randn(3, 7, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
    theirs = losses.MultipleNegativesRankingLoss(None).compute_loss_from_embeddings(list(columns), None)
    unit, keys = F.normalize(columns, dim=-1), torch.arange(1, 15).view(7, 2)
    task = contrastive.Contrastive(torch.nn.Identity(), ["mean"], scale=20)
    ours = task.batch_loss(unit[0], unit[1:].transpose(0, 1), keys, torch.arange(7)).total / 7
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, columns)) for loss in (ours, theirs)))


@pytest.mark.parametrize(("chunk", "many"), [(2**24, 2**18), (30, 0)])
def test_no_text_that_is_right_for_an_anchor_is_its_negative(monkeypatch, chunk, many):
    monkeypatch.setattr(contrastive, "SCORES_IN_A_CHUNK", chunk)
    monkeypatch.setattr(contrastive, "_MANY_SCORES", many)
    anchor_keys = [1, 2, 3, 3, 4]
    keys = [[1, 0, 0], [1, 2, 0], [2, 0, 0], [3, 1, 4], [4, 0, 0]]
    vectors = torch.randn(10, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    anchors, texts = vectors[:5], vectors[5:]
    expected, everything = 0, [key for row in keys for key in row if key]
    for anchor, (positive, *_) in zip(anchor_keys, keys, strict=True):
        right = {row[0] for other, row in zip(anchor_keys, keys, strict=True) if other == anchor}
        choices = [positive, *(key for key in everything if key not in right)]
        expected -= (2 * texts[choices] @ anchors[anchor]).log_softmax(0)[0]
    task = contrastive.Contrastive(torch.nn.Identity(), ["mean"], scale=2)
    ours = task.batch_loss(
        anchors[anchor_keys], texts[torch.tensor(keys)], *map(torch.tensor, (keys, anchor_keys))
    )
    torch.testing.assert_close(
        *((loss, torch.autograd.grad(loss, vectors)) for loss in (ours.total, expected))
    )


def test_the_work_follows_the_number_of_texts():
    def multiplications(most_negatives):
        keys = torch.zeros(500, 1 + most_negatives, dtype=torch.int64)
        keys[:, :2], keys[0] = torch.arange(1, 1001).view(500, 2), torch.arange(2000, 2001 + most_negatives)
        task = contrastive.Contrastive(torch.nn.Identity(), ["mean"], scale=2)
        with FlopCounterMode(display=False) as counter:
            task.batch_loss(torch.ones(500, 4), torch.ones(*keys.shape, 4), keys, torch.arange(500))
        return counter.get_total_flops()

    assert multiplications(100) / multiplications(1) == pytest.approx(1099 / 1000)


@pytest.mark.parametrize("mode", POOLINGS)
def test_pooling_is_that_of_sentence_transformers(mode):
    states = torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(5) < torch.tensor([[5], [1], [3]])).long()
    theirs = modules.Pooling(4, mode)({"token_embeddings": states, "attention_mask": mask})
    torch.testing.assert_close(pooled(states, mask, [mode]), theirs["sentence_embedding"])


def test_a_lora_export_loads_as_an_adapter_and_merged(base, train_here, tmp_path):
    run = train_here(recipe(base, model={"lora": {"r": 2}}))
    Export(Checkpoint(locate_checkpoint(run.folder)), merge=True).write(tmp_path / "merged")
    assert abs(held_out_loss(load(base["model"]["hf"])) - run.column("eval_loss")[-1]) > 1e-2
    for folder in (run.folder / "final", tmp_path / "merged"):
        assert held_out_loss(load(folder)) == pytest.approx(run.column("eval_loss")[-1], abs=1e-5)


@pytest.mark.parametrize(
    ("architecture", "sizes", "mode"),
    [
        ("t5", {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2}, "mean"),
        (
            "llama",
            {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2},
            "lasttoken",
        ),
    ],
)
def test_a_plain_model_is_exported_with_its_pooling(base, train_here, architecture, sizes, mode):
    run = train_here(recipe(base, model={"hf": None, "architecture": architecture, "args": sizes}))
    model = load(run.folder / "final").eval()
    assert model[1].pooling_mode == mode
    assert held_out_loss(model) == pytest.approx(run.column("eval_loss")[-1], abs=1e-5)


def test_a_pooled_end_token_learns_though_it_also_pads(base, train_here, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    decoder = transformers.LlamaModel(transformers.LlamaConfig(**sizes, vocab_size=31))
    words = transformers.AutoTokenizer.from_pretrained(base["model"]["hf"], pad_token="[SEP]")
    for part in (decoder, words):
        part.save_pretrained(tmp_path / "decoder")
    run, end = train_here(recipe(base, model={"hf": str(tmp_path / "decoder")})), words.sep_token_id
    assert not torch.equal(run.weights["embed_tokens.weight"][end], decoder.embed_tokens.weight[end])


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("modules.json", lambda old: [*old, {"type": "sentence_transformers.models.Dense"}], "and Dense"),
        (
            "config_sentence_transformers.json",
            lambda old: old | {"default_prompt_name": "q"},
            "default_prompt",
        ),
        ("1_Pooling/config.json", lambda old: old | {"include_prompt": False}, "include_prompt"),
    ],
)
def test_a_model_whose_embedding_would_differ_is_refused_by_name(
    base, train_here, tmp_path, file, change, named
):
    path = shutil.copytree(base["model"]["hf"], tmp_path / "other") / file
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    with pytest.raises(UserError, match=named):
        train_here(recipe(base, model={"hf": str(tmp_path / "other")}))


def test_a_models_prompts_for_queries_and_documents_are_trained_with(base, train_here, tmp_path):
    path = shutil.copytree(base["model"]["hf"], tmp_path / "other") / "config_sentence_transformers.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"prompts": {"query": "0 ", "document": "1 1 "}})
    )
    run = train_here(recipe(base, model={"hf": str(path.parent)}, batch={"train_batch_size": len(HELD_OUT)}))
    model = load(run.folder / "final")
    found = [pair["positive"] for pair in HELD_OUT] + [
        text for pair in HELD_OUT for text in pair["negatives"]
    ]
    scores = 10 * st.util.cos_sim(model.encode_query(TEXTS), model.encode_document(found))
    expected = F.cross_entropy(scores, torch.arange(len(TEXTS))).item()
    assert run.column("eval_loss")[-1] == pytest.approx(expected, abs=1e-5)


def test_a_batch_of_one_pair_needs_negatives_of_its_own(base, train_here, tmp_path):
    alone = recipe(base, batch={"train_batch_size": 1, "micro_batch_size": 1})
    (bare := tmp_path / "bare.jsonl").write_text(json.dumps(TRAIN[0]))
    with pytest.raises(UserError, match="a step has one pair, and the data has no negatives"):
        train_here(recipe(alone, data={"train": str(bare)}))
    assert max(train_here(alone).column("loss")) > 0


def test_verify_covers_it_with_dropout(base, world, tmp_path):
    content = recipe(base, model={"args": {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2}})
    plan = plan_recipe(write_recipe(tmp_path, content), [], detect_ranks(1))
    assert Comparison(plan, world, steps=2).check("fsdp").verdict is Verdict.OK


def test_show_data_names_each_text_of_a_pair(base, tmp_path):
    read = plan_recipe(write_recipe(tmp_path, base), [], detect_ranks(1)).recipe
    shown = list(previews(open_task(read)[0], read.data, 0, held_out=False, count=19))[2]
    texts = {
        "anchor": TRAIN[2]["anchor"],
        "positive": TRAIN[2]["positive"],
        "negative": TRAIN[2]["negatives"][0],
    }
    lines = "".join(run.text for run in shown.runs).splitlines()
    assert lines == [f"{name}: [CLS] {text} [SEP]" for name, text in texts.items()]
