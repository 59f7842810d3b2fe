"""`generate --image`, and the other commands on chats with images."""

import json

import pytest

from shardtrain.terminal import printable
from tests.support import seeing
from tests.support.ranks import write_recipe


def on_chats(folder, name, counts=(1, 0, 2), **sections):
    data = {"format": "chat", "train": str(seeing.write_chats(folder, counts)[0]), "workers": 0}
    model, batch = (
        {"hf": str(seeing.save_model(folder, name))},
        {"train_batch_size": 2, "micro_batch_size": 2},
    )
    return {"model": model, "data": data, "batch": batch, "train": {"steps": 1}} | sections


@pytest.mark.parametrize("name", seeing.CONFIGS)
def test_generate_answers_about_images_as_transformers_does(cli, train_with_cli, tmp_path, capsys, name):
    """Gemma's run is on text, so its checkpoint only carries the tower."""
    _, run = train_with_cli(on_chats(tmp_path, name, (0, 0) if name == "gemma3" else (1, 0)))
    images = [seeing.write_image(tmp_path / f"{n}.png", (16, 8 + 8 * n), n).name for n in range(2)]
    own, asked = seeing.processor(name), seeing.chat(images)["messages"][:1]
    inputs = seeing.inputs_of(own, tmp_path, asked, images, add_generation_prompt=True)
    ids = seeing.load_model(run / "final").generate(**inputs, max_new_tokens=12, do_sample=False)
    expected = own.decode(ids[0, inputs.input_ids.shape[1] :]).removesuffix("<end>")
    capsys.readouterr()
    flags = ["--max-new-tokens=12", *(f"--image={image}" for image in images)]
    for path in (run / "final", next((run / "checkpoints").glob("step-*"))):
        status, out, err = cli("generate", str(path), "what?", *flags)
        assert (status, out) == (0, printable(expected) + "\n"), err
    status, _, err = cli("generate", str(run), "what?", "--image=gone.png")
    assert status == 2 and "gone.png is missing" in err


@pytest.mark.parametrize("name", seeing.CONFIGS)
def test_deep_counts_the_towers_weights_and_activations(cli, tmp_path, name):
    def memory(counts, *overrides):
        path = write_recipe(tmp_path, on_chats(tmp_path, name, counts))
        status, out, err = cli("check-config", str(path), *overrides, "--deep", "--json")
        assert status == 0 and "left out" not in err, err
        return json.loads(out)["memory"]["ddp"]

    text, trained, frozen = memory((0, 0)), memory((1, 0)), memory((1, 0), "model.freeze=['*vis*']")
    assert text["weights"] < trained["weights"] == frozen["weights"]
    assert 0 < frozen["activations"] < trained["activations"]
