"""Baseline implementations of the benchmark jobs in torch, Captum, CRAFT, scikit-image and scikit-learn."""

import contextlib
import sys
import tempfile
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import timm
import torch
from harness import measure_min_time
from PIL import Image

warnings.simplefilter("ignore")


class _LayerReachedError(Exception):
    """Stops a forward pass at the layer."""


class TorchModel:
    """A timm model with frozen weights, so that backward passes stop at `layer`."""

    def __init__(self, model_name: str, layer: str, device: str, channels_last: bool = True) -> None:
        self.device = torch.device(device)
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        module = timm.create_model(model_name, pretrained=True).eval().requires_grad_(False)
        self.module = module.to(self.device, memory_format=self.layout)
        self.layer = module.get_submodule(layer)
        self.size = module.pretrained_cfg["input_size"][1:]
        self.mean, self.std = (torch.tensor(module.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
        self.batch_size = 256 if self.device.type == "cuda" else 8
        torch.backends.cudnn.benchmark = True

    def read_image(self, path: Path) -> np.ndarray:
        return np.asarray(Image.open(path).convert("RGB").resize(self.size[::-1], Image.Resampling.BICUBIC))

    def preprocess_images(self, pixels: np.ndarray) -> torch.Tensor:
        scaled = torch.as_tensor(np.asarray(pixels)).to(self.device).permute(0, 3, 1, 2) / 255
        normalized = (scaled - self.mean.to(self.device)) / self.std.to(self.device)
        return normalized.contiguous(memory_format=self.layout)

    @torch.inference_mode()
    def compute_activations(self, pixels: list[np.ndarray], pooled: bool = False) -> np.ndarray:
        outputs = []

        def record_output(_: object, __: object, output: torch.Tensor) -> None:
            outputs.append((output.mean((2, 3)) if pooled else output.flatten(1)).cpu())
            raise _LayerReachedError

        with self.layer.register_forward_hook(record_output):
            for start in range(0, len(pixels), self.batch_size):
                with contextlib.suppress(_LayerReachedError):
                    self.module(self.preprocess_images(np.array(pixels[start : start + self.batch_size])))
        return torch.cat(outputs).numpy()

    def compute_gradients(self, inputs: torch.Tensor, class_index: int) -> torch.Tensor:
        outputs = []

        def record_output(_: object, __: object, output: torch.Tensor) -> None:
            outputs.append(output.requires_grad_())

        with self.layer.register_forward_hook(record_output):
            return torch.autograd.grad(self.module(inputs)[:, class_index].sum(), outputs[0])[0]


def time_saliency(
    model_name: str, device: str, layer: str, images: np.ndarray, method: str, channels_last: bool
) -> tuple[float, np.ndarray]:
    """Return the seconds and maps of `method`, computed with autograd or Captum and conceptrt's step counts."""
    from captum import attr

    peer = TorchModel(model_name, layer, device, channels_last)
    layer_gradient = attr.LayerGradientXActivation(peer.module, peer.layer, multiply_by_inputs=False)
    baseline = peer.preprocess_images(np.zeros_like(images[:1]))

    def compute_guided_gradients(inputs: torch.Tensor) -> torch.Tensor:
        # Captum's GuidedBackprop reaches only the input, so this is autograd with the same rule.
        def rectify_gradient(_: object, __: object, output: torch.Tensor) -> None:
            if output.requires_grad:
                output.register_hook(torch.relu)

        with contextlib.ExitStack() as hooks:
            for module in peer.module.modules():
                if isinstance(module, torch.nn.ReLU):
                    hooks.enter_context(module.register_forward_hook(rectify_gradient))
            return peer.compute_gradients(inputs, 0)

    def compute_smoothgrad(inputs: torch.Tensor) -> torch.Tensor:
        noise_std = 0.15 / float(peer.std.mean())
        return attr.NoiseTunnel(layer_gradient).attribute(
            inputs.requires_grad_(), nt_samples=16, nt_samples_batch_size=peer.batch_size, stdevs=noise_std, target=0
        )

    methods = {
        "activations and gradients": lambda x: peer.compute_gradients(x, 0),
        "vanilla": lambda x: layer_gradient.attribute(x.requires_grad_(), 0),
        "gradient-x-activation": lambda x: attr.LayerGradientXActivation(peer.module, peer.layer).attribute(
            x.requires_grad_(), 0
        ),
        "guided": compute_guided_gradients,
        "integrated-gradients": lambda x: attr.LayerConductance(peer.module, peer.layer).attribute(
            x, baseline, 0, n_steps=32, internal_batch_size=peer.batch_size
        ),
        "smoothgrad": compute_smoothgrad,
    }
    batch_size = 1 if method in ("integrated-gradients", "smoothgrad") else peer.batch_size

    def compute_maps(image_subset: np.ndarray) -> np.ndarray:
        parts = (
            methods[method](peer.preprocess_images(image_subset[start : start + batch_size]))
            for start in range(0, len(image_subset), batch_size)
        )
        return np.concatenate([part.detach().cpu().numpy() for part in parts])

    compute_maps(images[:batch_size])
    return measure_min_time(lambda: compute_maps(images))


def run_tcav(
    model_name: str,
    device: str,
    layer: str,
    paths: list[Path],
    concept_directory: Path,
    random_paths: list[Path],
    class_index: int,
) -> tuple[None, dict[str, float]]:
    """Run Captum's TCAV for each concept against 20 random sets of 40 images, and return the mean scores."""
    from captum import concept as captum

    peer = TorchModel(model_name, layer, device, channels_last=False)

    def load_concept(concept_id: int, label: str, paths: list[Path]) -> captum.Concept:
        inputs = peer.preprocess_images(np.array([peer.read_image(path) for path in paths]))
        return captum.Concept(concept_id, label, torch.utils.data.DataLoader(inputs, batch_size=peer.batch_size))

    directories = sorted(concept_directory.iterdir())
    concepts = [load_concept(i, path.name, sorted(path.iterdir())[:40]) for i, path in enumerate(directories)]
    random_sets = [load_concept(100 + i, f"random{i}", random_paths[40 * i : 40 * i + 40]) for i in range(20)]
    with tempfile.TemporaryDirectory() as directory:
        scores = captum.TCAV(peer.module, [layer], save_path=directory).interpret(
            peer.preprocess_images(np.array([peer.read_image(path) for path in paths])).requires_grad_(),
            [[concept, random_set] for concept in concepts for random_set in random_sets],
            class_index,
        )

    def compute_mean_score(concept: captum.Concept) -> float:
        keys = (f"{concept.id}-{random_set.id}" for random_set in random_sets)
        return float(np.mean([scores[key][layer]["sign_count"][0].item() for key in keys]))

    return None, {concept.name: compute_mean_score(concept) for concept in concepts}


def run_ace(
    model_name: str,
    device: str,
    layer: str,
    paths: list[Path],
    random_paths: list[Path],
    class_index: int,
    split_sizes: tuple[int, int],
) -> tuple[None, np.ndarray]:
    """Run ACE as in the paper, with the t-test and no occlusion tests. Return the top concept's patches."""
    from scipy.stats import ttest_1samp
    from skimage.segmentation import slic
    from sklearn.cluster import KMeans
    from sklearn.linear_model import SGDClassifier

    peer, rng = TorchModel(model_name, layer, device), np.random.default_rng(0)

    def extract_patches(
        path: Path, levels: tuple[int, ...] = (15, 50, 80), max_count: int | None = None
    ) -> list[np.ndarray]:
        pixels, masks = peer.read_image(path), np.zeros((0, peer.size[0] * peer.size[1]), np.float32)
        for level in levels:
            labels = slic(pixels, level, compactness=20, sigma=1).ravel()
            new_masks = (labels == np.unique(labels)[:, None]).astype(np.float32)
            intersection = new_masks @ masks.T
            jaccard = intersection / (new_masks.sum(axis=1)[:, None] + masks.sum(axis=1) - intersection)
            masks = np.vstack(
                [masks, new_masks[(jaccard.max(axis=1, initial=0) <= 0.5) & (new_masks.mean(axis=1) > 0.001)]]
            )
        patches = []
        for mask in rng.permutation(masks)[:max_count].reshape(-1, *peer.size) > 0:
            rows, columns = np.nonzero(mask)
            box = np.s_[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
            filled = Image.fromarray(np.where(mask[box][..., None], pixels[box], np.uint8(118)))
            patches.append(np.asarray(filled.resize(peer.size[::-1], Image.Resampling.BICUBIC)))
        return patches

    discovery_count, scoring_count = split_sizes
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        patches_by_image = list(threads.map(extract_patches, paths[:discovery_count]))
        random_by_image = threads.map(lambda path: extract_patches(path, (50,), 3), random_paths[:267])
        random_patches = [patch for patches in random_by_image for patch in patches]
        segments = [patch for patches in patches_by_image for patch in patches]
        image_indices = np.repeat(np.arange(discovery_count), [len(patches) for patches in patches_by_image])
        embeddings = peer.compute_activations(segments, pooled=True)
        kmeans = KMeans(25, random_state=0).fit(embeddings)
        random_sets = peer.compute_activations(random_patches[:800]).reshape(20, 40, -1)
        scoring_paths = paths[discovery_count : discovery_count + scoring_count]
        scoring_inputs = peer.preprocess_images(np.array([peer.read_image(path) for path in scoring_paths]))
        gradients = peer.compute_gradients(scoring_inputs, class_index).flatten(1).cpu().numpy()
        scored_concepts = []
        for cluster, centroid in enumerate(kmeans.cluster_centers_):
            members = np.flatnonzero(kmeans.labels_ == cluster)
            size, image_count = len(members), len(set(image_indices[members]))
            if (
                image_count > discovery_count / 2
                or (image_count > discovery_count / 4 and size > discovery_count)
                or size > 2 * discovery_count
            ):
                nearest = members[np.argsort(np.linalg.norm(embeddings[members] - centroid, axis=1))[:40]]
                examples = peer.compute_activations([segments[member] for member in nearest])

                def fit_cav(negatives: np.ndarray, examples: np.ndarray = examples) -> np.ndarray:
                    labels = np.arange(len(examples) + len(negatives)) < len(examples)
                    classifier = SGDClassifier(alpha=0.01, random_state=0)
                    return classifier.fit(np.vstack([examples, negatives]), labels).coef_[0]

                vectors = np.array(list(threads.map(fit_cav, random_sets)))
                sensitivities = gradients @ (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).T
                scored_concepts.append(
                    (sensitivities.mean(), ttest_1samp((sensitivities > 0).mean(axis=0), 0.5).pvalue, nearest)
                )
    return None, np.array([segments[member] for member in max(scored_concepts, key=lambda entry: entry[0])[2]])


def run_craft(model_name: str, device: str, paths: list[Path], class_index: int) -> tuple[None, np.ndarray]:
    """Return CRAFT's concept importances, from its authors' package with its default settings."""
    sys.modules.setdefault("tensorflow", types.ModuleType("tensorflow"))  # imported by CRAFT, but unused with torch
    from craft.craft_torch import Craft

    peer = TorchModel(model_name, "layer4", device)
    craft = Craft(
        lambda inputs: peer.module.forward_features(inputs.contiguous(memory_format=peer.layout)),
        lambda features: peer.module.fc(features.mean((2, 3))),
        batch_size=peer.batch_size,
        device=device,
    )
    inputs = peer.preprocess_images(np.array([peer.read_image(path) for path in paths])).cpu()
    craft.fit(inputs)
    return None, craft.estimate_importance(inputs, class_index)
