"""A language model rebuilt from its saved weights alone, in one process, to write with."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardtrain.backends.precision import compute_dtype
from shardtrain.checkpoint.base_files import describe_base
from shardtrain.checkpoint.saved import SavedWeights, open_saved
from shardtrain.config.schema.model import GptArgs, ModelConfig
from shardtrain.data.formats.chat.vision import Vision
from shardtrain.distributed.device import choose_device
from shardtrain.errors import UserError
from shardtrain.hf.config import stored_config
from shardtrain.hf.generating import silence_warnings, weightless_writer
from shardtrain.hf.saving import config_from
from shardtrain.models.gpt import GPT
from shardtrain.sampling.decoders import Prefix
from shardtrain.sampling.draws import Sampling
from shardtrain.sampling.sampler import Completion, Listener, ModelSampler, Request
from shardtrain.seeds import derive_seed
from shardtrain.terminal import log
from shardtrain.training.init_from.loading import load_weights
from shardtrain.weights.blueprint import Blueprint


@dataclass(frozen=True)
class Generation:
    """What is to be written."""

    max_new_tokens: int
    temperature: float = 0.0
    top_k: int | None = None
    seed: int = 0


class LanguageModel(ABC):
    """It has no weights until `load`, so that a mistake in the prompt costs no time."""

    end_tokens: tuple[int, ...] = ()
    has_encoder = False
    vision: Vision | None = None  # if it is to be shown images

    def __init__(self, saved: SavedWeights, module: Any, config: ModelConfig) -> None:
        self.saved, self.module, self._config = saved, module.eval(), config
        self.vocab_size = len(module.get_input_embeddings().weight)
        self._device = choose_device()

    def load(self) -> None:
        blueprint = load_weights(Blueprint(self.module, _no_weights), self.saved, self._config).blueprint
        blueprint.fill(self.module.parameters(), self._device, compute_dtype("auto", self._device))
        blueprint.move_buffers(self._device)

    @abstractmethod
    def write(self, prompt: Prefix, wanted: Generation, listener: Listener) -> None: ...

    def _complete(self, request: Request, wanted: Generation) -> Completion:
        sampler = ModelSampler(self.module, self._device, compute_dtype("auto", self._device))
        return sampler.complete([request], Sampling(wanted.temperature, wanted.top_k or 0), self.vision)[0]


def open_language_model(path: Path, base: str | None, sees_images: bool = False) -> LanguageModel:
    """`base` says where a LoRA run's frozen weights have moved."""
    saved = open_saved(path)
    if base and not saved.lacks_base:
        raise UserError(f"--base: {saved.path} has all of its weights.")
    if saved.settings.get("model.name") == "gpt":
        return _BuiltIn(saved)
    if saved.lacks_base and not saved.settings and (source := base or saved.base_name):  # peft's own
        config = stored_config(ModelConfig(hf=source))
        return _FromTransformers(replace(saved, base=describe_base(source)), config, source, sees_images)
    if values := saved.configs.get("config.json"):
        if (config := config_from(values)) is None:
            raise UserError(f"{saved.path} needs Python code of its own. Generate with transformers instead.")
        return _FromTransformers(saved, config, base, sees_images)
    if not saved.settings:
        raise UserError(f"{saved.path} does not say what model it is. Name its run, or export it again.")
    raise UserError(
        f"{saved.path} holds {saved.settings['model.name'] or 'the model of a factory'}, and generate takes "
        "the built-in gpt and transformers' language models."
    )


class _BuiltIn(LanguageModel):
    def __init__(self, saved: SavedWeights) -> None:
        args = saved.settings["model.args"]
        vocab_size, context = (saved.tensors[f"{name}.weight"].shape[0] for name in ("tokens", "positions"))
        sizes: dict[str, Any] = {"vocab_size": vocab_size, "context": context}
        with torch.device("meta"):
            module = GPT(**GptArgs(**args).model_dump() | sizes)
        super().__init__(saved, module, ModelConfig(name="gpt", args=args))

    def write(self, prompt: Prefix, wanted: Generation, listener: Listener) -> None:
        """Once its context is full, it sees the latest tokens."""
        ids, context, end = list(prompt.ids), self.module.context, len(prompt.ids) + wanted.max_new_tokens
        while len(ids) < end:
            seen = ids[-context:]
            request = Request(
                Prefix(seen),
                derive_seed(wanted.seed, len(ids)),
                min(end - len(ids), context + 1 - len(seen)),
                listener,
            )
            if (completion := self._complete(request, wanted)).has_stopped:
                return
            ids += completion.ids


class _FromTransformers(LanguageModel):
    def __init__(self, saved: SavedWeights, config: Any, base: str | None, sees_images: bool) -> None:
        self.has_encoder = bool(getattr(config, "is_encoder_decoder", False))
        if (
            module := weightless_writer(config, saved.configs.get("generation_config.json"), sees_images)
        ) is None:
            name = (config.architectures or [config.model_type])[0]
            raise UserError(f"{saved.path} holds a {name}, which writes no text. Try shardtrain eval.")
        ends = module.generation_config.eos_token_id
        self.end_tokens = (ends,) if isinstance(ends, int) else tuple(ends or ())
        super().__init__(saved, module, ModelConfig(architecture=config.model_type, hf=base))

    def write(self, prompt: Prefix, wanted: Generation, listener: Listener) -> None:
        room = self._room(len(prompt.ids), wanted.max_new_tokens)
        if self.has_encoder:
            self._answer_source(torch.tensor([prompt.ids], device=self._device), room, wanted, listener)
        else:
            self._complete(Request(prompt, derive_seed(wanted.seed, len(prompt.ids)), room, listener), wanted)

    def _answer_source(self, ids_1T: Tensor, room: int, wanted: Generation, listener: Listener) -> None:
        """Through transformers, which knows how each encoder-decoder starts."""

        def is_over(so_far_1T: Tensor, *_: object, **__: object) -> Tensor:
            return torch.tensor([listener(int(so_far_1T[0, -1]))], device=so_far_1T.device)

        draws = {"temperature": wanted.temperature, "top_k": wanted.top_k or 0, "top_p": 1.0}
        torch.manual_seed(wanted.seed)
        silence_warnings()  # of the settings that these replace
        self.module.generate(
            ids_1T,
            attention_mask=torch.ones_like(ids_1T),
            max_new_tokens=room,
            num_beams=1,
            do_sample=wanted.temperature > 0,
            stopping_criteria=[is_over],
            **(draws if wanted.temperature else {}),
        )

    def _room(self, prompt: int, wanted: int) -> int:
        context = getattr(self.module.config.get_text_config(), "max_position_embeddings", None) or 0
        if context <= 0:
            return wanted
        room = context - (1 if self.has_encoder else prompt)
        if prompt > context or room < 1:
            raise UserError(f"The prompt has {prompt:,} tokens, and the model's context is {context:,}.")
        if room < wanted:
            log.warning(f"The model's context of {context:,} tokens has room for only {room:,} new ones.")
        return min(room, wanted)


def _no_weights(name: str, *_: int) -> NoReturn:
    raise AssertionError(f"{name} was not loaded")
