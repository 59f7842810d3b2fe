"""The `tokens` format: files of ids, read where they lie. A large corpus is not read before it is needed."""

from typing import Any

import numpy as np

from shardtrain.config.schema.data import Files
from shardtrain.data.formats.digests import SMALL, Checksum, digest_of, in_runs, probes, read_digest
from shardtrain.data.formats.shards import TokenShard, document_starts, index_of, open_shard
from shardtrain.data.formats.windows import Delimited, Joined, Marked, Stretch, Tokens, WindowFormat, Windows
from shardtrain.data.preparing.cache import ArrayFile, Writer, cached, find
from shardtrain.data.preparing.files import HubDataset, Selection, Source, signature, total_bytes, unreadable
from shardtrain.data.preparing.pieces import Piece, prepared
from shardtrain.data.preparing.progress import Advance
from shardtrain.data.preparing.tokenizer import ByteTokenizer
from shardtrain.data.samples import Corpus, content_hash
from shardtrain.errors import UserError
from shardtrain.storage import concurrently, is_remote
from shardtrain.terminal import log

_SUFFIXES = (".bin", ".npy")
_ALWAYS_CHECKED = 1 << 25  # tokens of local files, which take a tenth of a second
_PIECE_TOKENS = 1 << 28


class TokenFormat(WindowFormat):
    suffixes = _SUFFIXES

    def select(self, files: Files, key: str) -> Selection:
        selection = super().select(files, key)
        for path in selection.paths:
            for beside in (index_of(path), path.with_suffix(".csv.gz")):  # Megatron's, OLMo's
                selection.skipped.pop(beside, None)
        return selection

    def open(self, selection: Selection) -> Corpus:
        config, key = self.config, selection.key
        inputs = [signature(selection.sources), config.token_dtype]
        survey, released = self._survey(selection, inputs)
        files = [
            ArrayFile(path, *layout) for path, layout in zip(selection.paths, survey["files"], strict=True)
        ]
        tokens = Joined(files)
        windows = Windows(self._with_documents(files, survey["has_indices"], key), self.seq_len, key)
        largest, checksum, is_large = survey["largest_token"], None, len(tokens) > SMALL
        is_probed = is_large and not released
        if released:
            largest = released["largest_token"]
        elif is_large and self._is_read_through(selection, len(tokens)):
            pieces = [
                _to_check(file, start) for file in files for start in range(0, len(file), _PIECE_TOKENS)
            ]
            facts = [entry.facts for entry in prepared(config, "tokens", pieces, f"Checking {key}")]
            largest, checksum = max(each["largest_token"] for each in facts), Checksum.of_parts(facts)
            is_probed = False

        def whole() -> str:
            return (
                released["digest"] if released else read_digest(config, key, [*inputs, survey], tokens, "<u4")
            )

        return Corpus(
            windows,
            survey["digest"],
            largest + 1,
            largest,
            windows.counts,
            read_digest=whole if is_large else None,
            checksum=checksum,
            is_probed=is_probed,
        )

    def _survey(
        self, selection: Selection, inputs: list[Any]
    ) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """What the files' heads and some probes show, and what an earlier release found in all of them."""
        config, model = self.config, self.purpose.model
        is_stated, vocabulary = "token_dtype" in config.model_fields_set, model.args.get("vocab_size") or 0
        is_far = any(map(is_remote, selection.paths))
        each: Any = concurrently if is_far else lambda function, items: list(map(function, items))

        def shard(source: Source) -> TokenShard:
            if isinstance(source, HubDataset) or source.suffix.lower() not in _SUFFIXES:
                raise UserError(
                    f"{selection.key}: the `tokens` format reads .bin and .npy files, and {source.name} is "
                    "neither."
                )
            try:
                return open_shard(source, total_bytes([source]), config.token_dtype, is_stated, vocabulary)
            except OSError as error:
                raise unreadable(error, source) from error

        def look(_: Writer | None = None) -> dict[str, Any]:
            shards = each(shard, selection.sources)
            tokens = Joined(shard.ids for shard in shards)
            if len(tokens) <= SMALL:
                runs = each(lambda shard: _checked(shard.ids, 0, shard.ids[:]), shards)
                digest = digest_of(runs)
            else:
                runs = each(tokens.__getitem__, probes(tokens))
                runs += [_checked(shard.ids, 0, shard.head) for shard in shards]
                digest = f"{content_hash([[len(shard.ids) for shard in shards], digest_of(runs)]):016x}"
            return {
                "files": [[shard.ids.dtype, len(shard.ids), shard.ids.header_bytes] for shard in shards],
                "has_indices": all(shard.has_index for shard in shards),
                "are_raw": all(shard.is_raw for shard in shards),
                "largest_token": max(int(ids.max(initial=0)) for ids in runs),
                "digest": digest,
            }

        # A file's .idx may come or go, so only where looking is dear is what was seen kept.
        survey = cached(config, "shards", [*inputs, is_stated], look).facts if is_far else look()
        released = find(config, "tokens", inputs) if survey["are_raw"] else None
        return survey, released.facts if released else None

    def _is_read_through(self, selection: Selection, tokens: int) -> bool:
        if tokens <= _ALWAYS_CHECKED and not any(map(is_remote, selection.paths)):
            return True
        model = self.purpose.model
        takes_size_from_data = model.name or (model.architecture and not self.config.tokenizer)
        if not takes_size_from_data or model.args.get("text_config", model.args).get("vocab_size"):
            return False
        log.info(f"{selection.key}: is read through for its largest id. model.args.vocab_size spares that.")
        return True

    def _with_documents(self, files: list[ArrayFile], has_indices: bool, key: str) -> list[Tokens]:
        config, tokenizer = self.config, self.tokenizer
        if not config.mask_documents:
            return [*files]
        if config.eos_token_id is not None:
            return [Delimited(Joined(files), config.eos_token_id, None)]
        if has_indices:
            entries = prepared(config, "starts", list(map(_to_index, files)), f"Reading the indices of {key}")
            return [
                Marked(file, entry.arrays.get("starts")) for file, entry in zip(files, entries, strict=True)
            ]
        if isinstance(tokenizer, ByteTokenizer) or (eos := tokenizer.token_id(tokenizer.eos_token)) is None:
            raise UserError(
                f"data.mask_documents: nothing says where the documents of {key} end. Give a data.tokenizer "
                "that has an EOS token, or data.eos_token_id, or put Megatron's .idx beside each file."
            )
        bos = tokenizer.token_id(tokenizer.bos_token)
        return [Delimited(Joined(files), eos, None if bos == eos else bos)]


def _to_check(file: ArrayFile, start: int) -> Piece:
    part = Stretch(file, start, min(start + _PIECE_TOKENS, len(file)))

    def build(_: Writer, advance: Advance) -> dict[str, Any]:
        largest, checksum = 0, Checksum()
        for ids in in_runs(part):
            largest = max(largest, int(_checked(file, start + checksum.length, ids).max()))
            checksum.add(ids)
            advance(ids.nbytes)
        return {"largest_token": largest, **checksum.facts}

    inputs = [signature([file.path]), file.dtype, file.header_bytes, part.start, part.stop]
    return Piece(inputs, len(part) * np.dtype(file.dtype).itemsize, build)


def _to_index(file: ArrayFile) -> Piece:
    def build(writer: Writer, _: Advance) -> dict[str, Any]:
        for starts in document_starts(file):
            writer.append("starts", starts)
        return {}

    index = [index_of(file.path)]
    return Piece([signature(index)], total_bytes(index), build)


def _checked(file: ArrayFile, start: int, ids: np.ndarray) -> np.ndarray:
    if ids.min(initial=0) < 0:
        raise UserError(f"{file.path}: id {ids.min()} at index {start + ids.argmin()} is negative.")
    return ids
