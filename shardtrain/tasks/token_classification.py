"""`task.name: token_classification`: a tag for each word, and the F1 of the entities that the tags mark."""

import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from torch import Tensor, nn

from shardtrain.config.plan import Plan
from shardtrain.data.sources import Data
from shardtrain.errors import UserError
from shardtrain.extras import install_command
from shardtrain.hf.task_traits import class_names, without_generation
from shardtrain.losses.cross_entropy import cross_entropy_sum
from shardtrain.losses.logits import IGNORED
from shardtrain.tasks.base import Loss, Task, logits_of
from shardtrain.terminal import warn_once

_OUTSIDE = "O"
_IN_ENTITY = re.compile(r"(?P<place>[BIESLUM])(?:[-_](?P<kind>.+))?")


class TokenClassification(Task):
    """Takes the model's arguments, with `labels` for each token."""

    has_ragged_rows = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._settings, self._tags = without_generation(model), class_names(model)

    def prepare(self, plan: Plan, data: Data) -> None:
        if data.classes and len(data.classes) != len(self._tags):  # a model of the user's own names none
            self._tags = data.classes

    def loss(self, batch: Any, samples: int) -> Loss:
        if not isinstance(batch, Mapping) or not isinstance(labels := batch.get("labels"), Tensor):
            raise UserError(
                "data: token_classification takes a mapping of the model's arguments and `labels`."
            )
        inputs = {key: batch[key] for key in batch if key != "labels"}
        logits, count = logits_of(self.model(**inputs | self._settings)), (labels != IGNORED).sum()
        if logits.shape[:-1] != labels.shape:
            raise UserError(
                f"model: tagging needs outputs for each token, but they are {list(logits.shape)} "
                f"and the labels {list(labels.shape)}."
            )
        total = cross_entropy_sum(logits, labels.long())
        if self.model.training:
            return Loss(total, count)
        predicted = logits.argmax(-1)
        rows = predicted, labels, labels != IGNORED  # zeros pad them
        return Loss(total, count, {"accuracy": ((predicted == labels).sum(), count)}, rows)

    def score(self, *rows: Tensor) -> Mapping[str, float]:
        predicted, labels, is_word = rows
        tags = self._tags
        if find_spec("seqscore") is None or find_spec("sklearn") is None:
            warn_once(f"F1 needs seqscore and scikit-learn: {install_command('hf')}")
            return {}
        if _OUTSIDE not in tags and not all(map(_IN_ENTITY.fullmatch, tags or [""])):  # parts of speech, say
            from sklearn.metrics import f1_score

            return {"f1": f1_score(labels[is_word], predicted[is_word], average="macro", zero_division=0)}
        from seqscore.scoring import ClassificationScore, score_sequence_mentions

        score = ClassificationScore()
        for *sides, words in zip(predicted, labels, is_word, strict=True):
            found, right = (_entities([tags[label] for label in side[words].tolist()]) for side in sides)
            score_sequence_mentions(found, right, score)
        return {"f1": score.f1, "precision": score.precision, "recall": score.recall}


def _entities(tags: Sequence[str]) -> Any:
    """As conlleval finds them, in any scheme. seqscore can repair a model's stray tags only in BIO."""
    from seqscore.encoding import REPAIR_CONLL, get_encoding

    in_bio, has_ended = [], False
    for tag in tags:
        place, kind = match.groups("entity") if (match := _IN_ENTITY.fullmatch(tag)) else ("I", tag)
        in_bio.append(tag if tag == _OUTSIDE else f"{'B' if has_ended or place in 'BSU' else 'I'}-{kind}")
        has_ended = place in "ESLU"
    bio = get_encoding("BIO")
    return bio.decode_labels(bio.repair_labels(in_bio, REPAIR_CONLL))
