"""PyTorch's datasets, loaders and tensors as image sources."""

import numpy as np
import pytest
import torch
from PIL import Image
from support.color_model import COLORS, build_color_model, draw_labeled_color_scenes
from torch.utils.data import BatchSampler, DataLoader, Subset, SubsetRandomSampler, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from conceptrt.engine import InputError
from conceptrt.engine.data.decoding import identify_image
from conceptrt.engine.data.image_sources import list_images

SCENES = draw_labeled_color_scenes(scenes_per_class=2)
PIXELS = np.stack([pixels for pixels, _ in SCENES])
LABELS = torch.tensor([list(COLORS).index(color) for _, color in SCENES])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_color_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """Class directories whose sorted order (blue, red, yellow) differs from the model's class order."""
    image_directory = tmp_path_factory.mktemp("photos")
    for index, (pixels, color) in enumerate(SCENES):
        (image_directory / color).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(image_directory / color / f"{index}.png")
    return image_directory


def decode_labeled_images(source, model):
    records = list_images(source, model.classes, print)
    return sorted(
        (record.class_index, model.decode_image(identify_image(record)[0]).pixels.tobytes()) for record in records
    )


def test_dataset_types_give_same_images_and_labels(image_directory, model):
    tensors = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)
    for source in (
        ImageFolder(image_directory),
        DataLoader(ImageFolder(image_directory, transforms.ToTensor()), batch_size=4, shuffle=True),
        TensorDataset(tensors, LABELS),
        list(zip(tensors / 255, LABELS, strict=True)),
        {LABELS[start]: tensors[start : start + 2] for start in (0, 2, 4)},
    ):
        assert decode_labeled_images(source, model) == decode_labeled_images(SCENES, model)


def test_subset_selects_its_images(image_directory, model):
    expected = decode_labeled_images(SCENES[4:], model)
    assert decode_labeled_images(Subset(ImageFolder(image_directory), [1, 0]), model) == expected
    assert (
        decode_labeled_images(DataLoader(ImageFolder(image_directory), sampler=SubsetRandomSampler([0, 1])), model)
        == expected
    )


@pytest.mark.parametrize(
    "options", [{"sampler": [0, 1]}, {"batch_sampler": BatchSampler(SubsetRandomSampler([0, 1]), 2, drop_last=False)}]
)
def test_loader_yields_only_its_samplers_subset(image_directory, model, options):
    loader = DataLoader(ImageFolder(image_directory), **options)
    assert decode_labeled_images(loader, model) == decode_labeled_images(SCENES[4:], model)


def test_listing_image_folder_decodes_nothing(image_directory, model):
    loaded_images = []
    assert len(list_images(ImageFolder(image_directory, loaded_images.append), model.classes, print)) == 6
    assert not loaded_images


def test_model_accepts_dataset_and_tensor_targets(model):
    dataset = TensorDataset(torch.from_numpy(PIXELS), LABELS)
    expected = model.gradients(PIXELS, "features", LABELS.tolist())
    assert np.array_equal(model.gradients(dataset, "features", LABELS), expected)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (transforms.Normalize(0.5, 0.25), "seems to be normalized.*Take Normalize out"),
        (lambda image: image * torch.nan, "holds NaN"),
        (lambda image: image * torch.rand(()), "different content for image 0 each time"),
    ],
)
def test_normalized_or_random_transform_is_rejected(image_directory, model, transform, message):
    with pytest.raises(InputError, match=message):
        decode_labeled_images(
            ImageFolder(image_directory, transforms.Compose([transforms.ToTensor(), transform])), model
        )
