"""The settings of a training run. This module does not import PyTorch."""

from dataclasses import dataclass

from xfeat_ros.features.weights_file import ARCHITECTURES
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.settings import Settings, setting

DEFAULT_ARCHITECTURE = "tiny"
FROM_SCRATCH_MINUTES = 60.0
FINE_TUNING_MINUTES = 5.0


@dataclass(frozen=True)
class TrainingConfig(Settings):
    minutes: float = setting(
        0.0,
        f"The training duration. Without this or steps, {FINE_TUNING_MINUTES:.0f} to fine-tune and "
        f"{FROM_SCRATCH_MINUTES:.0f} from scratch.",
        (0, 100_000),
    )
    steps: int = setting(0, "The number of training steps. Unlike minutes, this is reproducible.", (0, 10**9))
    architecture: str = setting(
        "auto",
        "A built-in network's, or the paper's. auto is that of start, or else tiny.",
        choices=("auto", *ARCHITECTURES),
    )
    start: str = setting(
        "auto",
        "The weights to start from: tiny, small, xfeat, a file, or random. "
        "auto is random without an input, and else the architecture's own weights.",
    )
    teacher: str = setting(
        "auto",
        "The network whose descriptors are learned: small, xfeat or a file. "
        "auto is small, which is built in, except for the xfeat architecture.",
    )
    seed: int = setting(0, "The seed of the images, the warps and the random initial weights.", (0, 2**31))
    device: str = setting("cpu", "The device that runs the networks.", choices=("cpu", "cuda"))
    threads: int = setting(2, "The maximum number of threads that PyTorch uses.", (1, 64))
    weights_dir: str = setting("", "The directory of the XFeat authors' weights, as for the tracker.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.minutes and self.steps:
            raise InputError(f"set minutes ({self.minutes}) or steps ({self.steps}), not both")

    def select_teacher(self, start_architecture: str | None) -> str:
        """Return the teacher's name or path. `start_architecture` is that of the starting weights, if any."""
        if self.teacher != "auto":
            return self.teacher
        return "xfeat" if (start_architecture or self.architecture) == "xfeat" else "small"
