"""What a result was computed with."""

import json
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import torch

from avalanche_dgp import __version__

_PACKAGES = ("avalanche-lib", "torch", "torchvision", "numpy", "pyautoattack")


def versions() -> dict[str, str]:
    own = {"avalanche-dgp": __version__, "python": platform.python_version()}
    return own | {name: metadata.version(name) for name in _PACKAGES}


def commit() -> str | None:
    """Of the checkout, or of the git URL that was installed. A wheel has none."""
    root = Path(__file__).parents[3]
    try:
        if (root / ".git").exists():
            changed = _git(root, "status", "--porcelain", "--", "avalanche_dgp")
            return _git(root, "rev-parse", "HEAD") + ("-dirty" if changed else "")
        origin = metadata.distribution("avalanche-dgp").read_text("direct_url.json")
    except (OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError):
        return None
    return json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    processor = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        lines = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        processor = lines[0].partition(":")[2].strip() if lines else processor
    if device.type != "cpu":
        return f"{device.type} on {processor}"
    return f"{processor}, {torch.get_num_threads()} thread(s)"


def _git(root: Path, *arguments: str) -> str:
    command = ["git", "-C", str(root), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
