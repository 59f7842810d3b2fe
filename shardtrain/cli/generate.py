"""`shardtrain generate`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from shardtrain.cli.arguments import Base
from shardtrain.errors import UserError
from shardtrain.storage import as_path
from shardtrain.terminal import printable


def generate(
    path: Annotated[Path, typer.Argument(help="A run, a checkpoint or an exported folder.")],
    prompt: Annotated[str, typer.Argument(help="Text to continue, or a message to answer.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many tokens.")] = 200,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(min=1, help="Draw among this many of the likeliest.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63, help="The seed of the random draws.")] = 0,
    chat: Annotated[
        bool | None,
        typer.Option("--chat/--raw", help="Default: a chat if it has a template, unless it trained on text."),
    ] = None,
    system: Annotated[str | None, typer.Option(help="A chat's system message.")] = None,
    image: Annotated[
        list[Path] | None, typer.Option(help="An image for the message to begin with. Repeat it for more.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="bytes, a hub id or a folder, for weights that come without one.")
    ] = None,
    base: Base = None,
) -> None:
    """Print what a trained language model writes."""
    if top_k and not temperature:
        raise UserError("--top-k has an effect only with a --temperature above 0.")
    try:
        f"{prompt}{system}".encode()
    except UnicodeEncodeError:
        raise UserError("The prompt is not valid UTF-8.") from None
    from shardtrain.inference.language_model import Generation, open_language_model
    from shardtrain.inference.prompting import Transcript, open_saved_tokenizer, open_saved_vision, pose
    from shardtrain.sampling.decoders import Prefix

    with redirect_stdout(sys.stderr):
        model = open_language_model(as_path(path), base, sees_images=bool(image))
        reader = open_saved_tokenizer(model, tokenizer)
        model.vision = open_saved_vision(model, reader) if image else None
        posed = pose(prompt, system, chat, model, reader, image or ())
        model.load()
    transcript = Transcript(posed, reader, show=lambda text: print(printable(text), end="", flush=True))
    model.write(
        Prefix(posed.ids, posed.images), Generation(max_new_tokens, temperature, top_k, seed), transcript.add
    )
    transcript.finish()
    print()
