"""How a checkpoint recognises data in a built-in format: by its content, wherever the files lie."""

from dataclasses import dataclass, replace
from typing import Any

from shardtrain.config.schema.data import DEFAULT_SEQ_LEN, ROW_FORMATS, DataConfig
from shardtrain.data.samples import Corpus, content_hash

_IN_PARTS = "p"  # begins a fingerprint for which a large corpus was not read from end to end


@dataclass(frozen=True)
class Fingerprints:
    config: DataConfig
    corpora: dict[str, Corpus]
    """By their keys in the recipe."""
    samples: dict[str, int]
    """Of each training source, once it is split and packed."""

    @property
    def of_training(self) -> str:
        weights: list[Any] = [source.weight for source in self.config.mixture or []]
        if not any(isinstance(weight, dict) for weight in weights):
            weights = [weight / sum(weights) for weight in weights]
        return self._of(list(self.samples), weights)

    @property
    def checksums(self) -> dict[str, str]:
        """Of the sources whose digest is of parts only, but which have been read through anyway."""
        return {key: checksum for key in self.samples if (checksum := self.corpora[key].checksum)}

    def alone(self, key: str) -> str:
        return self._of([key], [])

    def id_of(self, key: str) -> str:
        return _hash([self.corpora[key].digest, self.samples[key]])

    def of_held_out(self, training: str) -> str:
        """Every evaluation reads these files through, so this may too."""
        digests: Any = [
            _read(corpus).digest for key, corpus in self.corpora.items() if key not in self.samples
        ]
        if isinstance(self.config.eval, dict):
            return _hash([[*self.config.eval], digests, self.config.stated_seq_len])
        return _hash([digests[0] if digests else training, self.config.stated_seq_len])

    def former(self, recorded: str) -> "Fingerprints | None":
        """As the release took them that `recorded` is from, unless those are these."""
        if recorded.startswith(_IN_PARTS) or not self.of_training.startswith(_IN_PARTS):
            return None
        return replace(self, corpora={key: _read(self.corpora[key]) for key in self.samples})

    def _of(self, keys: list[str], shares: list[Any]) -> str:
        config, content = self.config, [[self.corpora[key].digest, self.samples[key]] for key in keys]
        is_in_parts = any(self.corpora[key].read_digest for key in keys)
        # Only the settings that shape these sources, so that text is still known once chats have joined it.
        has_rows = any(config.training_files[key][1].format in ROW_FORMATS for key in keys)
        seq_len = config.seq_len or (None if has_rows else DEFAULT_SEQ_LEN)
        shape = [seq_len, config.pack and has_rows, config.eval_fraction, shares]
        return _IN_PARTS * is_in_parts + _hash([content, shape])


def _read(corpus: Corpus) -> Corpus:
    return replace(corpus, digest=corpus.read_digest(), read_digest=None) if corpus.read_digest else corpus


def _hash(value: Any) -> str:
    return f"{content_hash(value):016x}"
