"""The audit, ACE and plain inference on a GPU, each beside its peer or target. Prints Markdown; needs no network.

    python benchmarks/device.py IMAGES resnet50.onnx inception_v3.onnx [--part PART]... [--device cpu]

IMAGES has a directory for each ImageNet class. The models are exports of ResNet-50 and Inception v3.
`--device cpu` runs the same parts on the CPU, to try the script out. It needs the `bench` extra.
"""

import argparse
import contextlib
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from harness import COMMAND, measure_min_time, print_header, print_row, run_process
from precision import compare_with_seeds

from conceptrt.engine import Model, load

PARTS = ("jobs", "torch", "precision")


def time_jobs(images: Path, resnet: Path, inception: Path, scratch_directory: Path, device: str) -> None:
    """Time each job on one class and on all. The difference gives the time of each further class."""
    print_header("Job", "All classes, s", "Each further class, s", "GPU busy", "GPU memory, GB")
    class_names = sorted(path.name for path in images.iterdir())
    jobs = {
        "`audit`, ResNet-50": ["audit", resnet, images],
        "`ace --no-evidence`, Inception v3": ["ace", inception, images, "--no-evidence", "--layer", "Mixed_7a"],
    }
    for title, arguments in jobs.items():
        command = [COMMAND, *arguments, "--device", device, "-o", scratch_directory / arguments[0]]
        one_class = min(run_process([*command, "--class", class_names[0]]).seconds for _ in range(2))
        with monitor_gpu(device) as gpu_figures:
            all_classes = run_process(command).seconds
        marginal_seconds = (all_classes - one_class) / (len(class_names) - 1)
        precision = load(scratch_directory / arguments[0]).provenance.precision
        print_row(f"{title}, {precision}", f"{all_classes:.1f}", f"{marginal_seconds:.2f}", *gpu_figures)


@contextlib.contextmanager
def monitor_gpu(device: str) -> Iterator[list[str]]:
    """Yield a list that afterwards holds the mean utilization and the peak memory."""
    figures = ["–", "–"]
    if device == "cpu":
        yield figures
        return
    query = ["--query-gpu=utilization.gpu,memory.used", "--format=csv,noheader,nounits", "--id=0", "-lms", "100"]
    with subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE, text=True) as monitor:
        try:
            yield figures
        finally:
            monitor.terminate()
        utilization, memory = np.loadtxt(monitor.communicate()[0].splitlines(), delimiter=",", ndmin=2).T
    figures[:] = f"{utilization.mean():.0f}%", f"{memory.max() / 1024:.1f}"


def compare_with_torch(resnet: Path, device: str) -> None:
    """Time inference from and to host arrays. The peer has random weights, which doesn't change its time."""
    import timm
    import torch

    is_cuda = device != "cpu"
    images = np.random.default_rng(0).integers(0, 256, (2048 if is_cuda else 32, 224, 224, 3), np.uint8)
    model, dtype = Model(resnet, device=device, resize="stretch"), torch.float16 if is_cuda else torch.float32
    torch.backends.cudnn.benchmark = True
    peer = timm.create_model("resnet50").eval().requires_grad_(False)
    peer.to(device, dtype, memory_format=torch.channels_last)
    trunk = torch.nn.Sequential(*list(peer.children())[:7])

    def compute_gradient(inputs: torch.Tensor) -> torch.Tensor:
        hidden = trunk(inputs).requires_grad_()
        return torch.autograd.grad(peer.forward_head(peer.layer4(hidden))[:, 0].sum(), hidden)[0]

    def run_peer(function: Callable[[torch.Tensor], torch.Tensor]) -> np.ndarray:
        outputs = []
        for batch in torch.from_numpy(images).split(256 if is_cuda else 8):
            inputs = (batch.pin_memory() if is_cuda else batch).to(device, non_blocking=True)
            outputs.append(function(inputs.permute(0, 3, 1, 2).to(dtype) / 255).float().to("cpu", non_blocking=True))
        if is_cuda:
            torch.cuda.synchronize()
        return torch.cat(outputs).numpy()

    print_header("ResNet-50, images a second", "conceptrt", f"torch, channels-last, pinned, {dtype}", "Ratio")
    calls = {
        "`predict`": (lambda: model.predict(images), lambda: run_peer(peer)),
        "`gradients`": (lambda: model.gradients(images, "layer3", 0), lambda: run_peer(compute_gradient)),
    }
    for title, functions in calls.items():
        rate, peer_rate = (len(images) / measure_min_time(function, 4)[0] for function in functions)
        print_row(title, f"{rate:,.0f}", f"{peer_rate:,.0f}", f"{rate / peer_rate:.2f} ×")
    print(f"\nconceptrt ran in {', '.join(sorted(model.session_precisions))}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("images", "resnet", "inception"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--part", action="append", choices=PARTS)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    options = parser.parse_args()
    parts, models = options.part or PARTS, {"ResNet-50": options.resnet, "Inception v3": options.inception}
    with tempfile.TemporaryDirectory() as directory:
        if "jobs" in parts:
            time_jobs(options.images, options.resnet, options.inception, Path(directory), options.device)
        if "precision" in parts:
            compare_with_seeds(models, options.images, {"ace": []}, Path(directory), options.device)
    if "torch" in parts:  # last, since this process then holds GPU memory
        compare_with_torch(options.resnet, options.device)


if __name__ == "__main__":
    main()
