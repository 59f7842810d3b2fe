import itertools

import numpy as np
import pytest
import torch

from shardtrain.errors import UserError
from tests.data.support import data_of

Image = pytest.importorskip("PIL.Image")


def save(path, mode="RGB", color=(255, 0, 51), size=(5, 3)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, color).save(path)


@pytest.fixture
def pets(tmp_path):
    save(tmp_path / "pets/cat/a.png")
    save(tmp_path / "pets/cat/indoors/b.PNG", "L", 102, size=(9, 9))
    save(tmp_path / "pets/dog/a.png", "I;16", 204 * 257)
    return tmp_path / "pets"


def test_images_of_any_mode_and_size_become_squares_labelled_by_folder(pets):
    data = data_of(format="images", train=pets, image_size=4)
    pixels, labels = data.collate(list(data.train))
    colors = torch.tensor([[1, 0, 0.2], [0.4] * 3, [0.8] * 3])
    torch.testing.assert_close(pixels, colors[:, :, None, None].expand(3, 3, 4, 4))
    torch.testing.assert_close(labels, torch.tensor([0, 0, 1]))
    assert data.classes == ["cat", "dog"]


def test_stray_files_change_nothing(pets):
    clean = data_of(format="images", train=pets)
    for stray in ["cat/Thumbs.db", "cat/._a.png", "notes/a.txt", ".thumbnails/a.png", "__MACOSX/cat/a.png"]:
        (pets / stray).parent.mkdir(parents=True, exist_ok=True)
        (pets / stray).write_text("not an image")
    save(pets / "overview.png")
    cluttered = data_of(format="images", train=pets)
    assert (cluttered.fingerprint, cluttered.classes) == (clean.fingerprint, clean.classes)


def test_a_photograph_is_turned_upright(pets):
    on_its_head = Image.Exif()
    on_its_head[0x0112] = 3
    Image.fromarray(np.array([[0, 0], [255, 255]], np.uint8)).save(pets / "cat/a.png", exif=on_its_head)
    pixels, _ = data_of(format="images", train=pets, image_size=2).train[0]
    assert pixels[0].tolist() == [[255, 255], [0, 0]]


def test_evaluation_uses_the_training_labels_and_refuses_other_classes(pets, tmp_path):
    save(tmp_path / "held_out/dog/a.png")
    assert data_of(format="images", train=pets, eval=tmp_path / "held_out").eval[0][1] == 1
    save(tmp_path / "held_out/fox/a.png")
    with pytest.raises(UserError, match="the class 'fox' has no folder"):
        data_of(format="images", train=pets, eval=tmp_path / "held_out")


def test_a_damaged_image_is_named_before_training(pets):
    (pets / "dog/a.png").write_bytes((pets / "dog/a.png").read_bytes()[:45])
    with pytest.raises(UserError, match=r"dog/a\.png: cannot be read as an image"):
        data_of(format="images", train=pets)


def test_a_folder_without_classes_is_refused(pets):
    with pytest.raises(UserError, match="a folder of images for each class"):
        data_of(format="images", train=pets / "dog")


@pytest.mark.parametrize("classes", [["cat", "dog"], [""]])
def test_splits_are_not_taken_for_classes(tmp_path, classes):
    for split, name in itertools.product(["train", "val"], classes):
        save(tmp_path / "pets" / split / name / "a.png")
    with pytest.raises(
        UserError, match=r"are splits \(train, val\), not classes.*pets/train, as data\.train"
    ):
        data_of(format="images", train=tmp_path / "pets")


def test_a_train_can_be_a_class(pets):
    save(pets / "train/a.png")
    assert data_of(format="images", train=pets).classes == ["cat", "dog", "train"]


def test_a_class_is_read_or_named(pets, warnings):
    save(pets / "fox/a.jfif")
    (pets / "owl").mkdir()
    (pets / "owl/a.heic").touch()
    assert data_of(format="images", train=pets).classes == ["cat", "dog", "fox"]
    assert "no class is made of owl" in warnings[0]
    assert "skips 1 file" in warnings[1]
