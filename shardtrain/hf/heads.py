"""The transformers class that a task needs, and the head that it puts on the base model."""

from typing import Any

from torch import nn
from torch.utils._pytree import tree_leaves

from shardtrain.config.problems import listed
from shardtrain.config.schema.task import TASKS, task_spec
from shardtrain.config.schema.task_spec import Head
from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.hf.data_shape import DataShape
from shardtrain.terminal import log


class HeadKind(Head):
    """A task's head, with what transformers knows of it."""

    def classes(self) -> Any:
        return getattr(require("transformers", "hf"), f"MODEL_{self.mapping}MAPPING")

    def takes(self, architecture: Any) -> bool:
        return type(architecture) in self.classes()

    def has_built(self, model: Any) -> bool:
        return isinstance(model, self.classes().get(type(model.config), ()))


CAUSAL_LM, MASKED_LM, SEQ2SEQ = (
    HeadKind(*TASKS[name].head) for name in ("causal_lm", "masked_lm", "seq2seq")
)
# peft's class for a task would load the language model alone, where the adapter's names match nothing.
MULTIMODAL_LM = CAUSAL_LM._replace(
    auto_class="AutoModelForMultimodalLM", mapping="FOR_MULTIMODAL_LM_", peft_task=None
)
_NO_AND_YES = (
    ["0", "1"],
    ["false", "true"],
    ["no", "yes"],
    ["negative", "positive"],
    ["irrelevant", "relevant"],
)
_HEADS = [head for spec in TASKS.values() for head in (spec.head, spec.image_head) if head]
_FIRST_OF_CLASS = {head.auto_class: head for head in reversed(_HEADS) if head.outputs != "embeddings"}
_WITH_HEADS = [HeadKind(*head) for head in dict.fromkeys(_HEADS) if head in _FIRST_OF_CLASS.values()]


def kind_for(data: DataShape, architecture: Any) -> HeadKind:
    spec = task_spec(data.task)
    if spec.image_head:
        kind = HeadKind(*spec.image_head)
        if data.images or (data.largest_token is None and kind.takes(architecture)):
            return kind
    has_decoder = getattr(architecture, "is_encoder_decoder", False)
    return HeadKind(*(spec.encoder_decoder_head if has_decoder and spec.encoder_decoder_head else spec.head))


def as_named(kind: HeadKind, architecture: Any) -> HeadKind:
    """A multimodal checkpoint keeps its class, of which transformers' causal class may be only a part."""
    if (
        kind != CAUSAL_LM
        or getattr(architecture, "is_encoder_decoder", False)
        or not MULTIMODAL_LM.takes(architecture)
    ):
        return kind
    causal = CAUSAL_LM.classes().get(type(architecture), None)
    is_whole = causal is MULTIMODAL_LM.classes()[type(architecture)]
    return (
        kind
        if is_whole or (causal and causal.__name__ in (architecture.architectures or ()))
        else MULTIMODAL_LM
    )


def scores_yes_or_no(architecture: Any, data: DataShape) -> bool:
    """Whether it is a classifier with one output, as a reranker is, which two such classes can train."""
    is_classifier = any(name.endswith("Classification") for name in architecture.architectures or ())
    return (
        is_classifier
        and not data.multi_label
        and architecture.num_labels == 1
        and [name.casefold() for name in data.classes] in _NO_AND_YES
    )


def kind_of(model: nn.Module) -> HeadKind | None:
    """For a model that a factory took from transformers."""
    return next((kind for kind in _WITH_HEADS if kind.has_built(model)), None)


def require_fit(kind: HeadKind, architecture: Any, named: str) -> None:
    if kind.takes(architecture):
        return
    suited = [other.task for other in _WITH_HEADS if other.takes(architecture)]
    advice = f" It suits {listed(suited, 'and')}: see task.name." if suited else ""
    raise UserError(f"{named} is not {kind.in_words}.{advice}{kind.advice}")


def head_modules(model: Any) -> list[str]:
    """The modules that stand on a classifier's base model, or that a model of timm names as its own."""
    if hasattr(model.base_model, "get_classifier"):
        heads = tree_leaves(model.base_model.get_classifier())  # a distilled one has two
        return [name for name, module in model.named_modules() if module in heads]
    return [
        name
        for name, child in model.named_children()
        if child is not model.base_model and any(True for _ in child.parameters())
    ]


def class_parameters(model: Any) -> list[str]:
    """Those with a row for each class: of a classifier's last layer, or of a distilled one's two."""
    layers = [
        (path, layer)
        for head in head_modules(model)
        for path, layer in model.get_submodule(head).named_modules(prefix=head)
        if isinstance(layer, nn.Linear) and layer.out_features == model.config.num_labels
    ]
    # A square one before the last only happens to be as wide as there are classes.
    outputs = [each for each in layers[:-1] if each[1].in_features != each[1].out_features] + layers[-1:]
    return [name for path, layer in outputs for name, _ in layer.named_parameters(path)]


def name_classes(architecture: Any, data: DataShape) -> list[int] | None:
    """Writes the data's classes into the config.

    If it knew them already in another order, returns the place that each had.
    """
    known = [str(name) for _, name in sorted(architecture.id2label.items())]
    if data.regression:
        architecture.num_labels, architecture.problem_type = 1, "regression"
    if not (names := list(data.classes)):
        return None
    are_ids = names == [str(label) for label in range(len(known))]
    if are_ids and known != [f"LABEL_{name}" for name in names]:
        names = known
        log.info(f"model: the labels from 0 on have the names in its id2label: {', '.join(names):.200}.")
    architecture.id2label = dict(enumerate(names))
    architecture.label2id = {name: label for label, name in enumerate(names)}
    architecture.problem_type = f"{'multi' if data.multi_label else 'single'}_label_classification"
    before, now = ([name.casefold() for name in some] for some in (known, names))
    is_reordered = before != now and sorted(before) == sorted(set(now)) and len(before) == len(now)
    return [before.index(name) for name in now] if is_reordered else None
