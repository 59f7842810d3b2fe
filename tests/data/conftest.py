import pytest

from shardtrain.terminal import log
from tests.data.support import write_jsonl

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Where the test's prepared data goes, instead of the user's cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    return tmp_path / ".cache" / "shardtrain"


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    """A small byte-level BPE with a chat template that has no generation tags."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import ByteLevelBPETokenizer

    trained = ByteLevelBPETokenizer(trim_offsets=True)
    text = ["Hello there, user and assistant. The quick brown fox says hello.\n\n  Bye for now!"]
    special = ["<|start|>", "<|end|>"]
    trained.train_from_iterator(text, 320, min_frequency=1, special_tokens=special, show_progress=False)
    folder = tmp_path_factory.mktemp("tokenizer")
    trained.save(str(folder / "tokenizer.json"))
    transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), eos_token="<|end|>", chat_template=CHATML
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tokenizer(tokenizer_folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tokenizer_folder)


@pytest.fixture
def warnings(monkeypatch):
    """What the user is warned of, however logging is set up."""
    said = []
    monkeypatch.setattr(log, "warning", said.append)
    return said


@pytest.fixture
def chats(tmp_path):
    """The recipe keys for a file of the given rows."""
    return lambda *rows: {"format": "chat", "train": write_jsonl(tmp_path / "chats.jsonl", rows)}
