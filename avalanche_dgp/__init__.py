"""Double Gradient Projection and related methods, as plugins for Avalanche."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Importing Avalanche takes seconds, so each name is loaded when it is first used.
_HOMES = {
    "AdNSPlugin": "plugins.adns",
    "AdamNSCLPlugin": "plugins.adam_nscl",
    "AdversarialTrainingPlugin": "defenses.adversarial_training",
    "DGPError": "errors",
    "DGPPlugin": "plugins.dgp",
    "DenseGradientsPlugin": "plugins.dense_gradients",
    "DistillationPlugin": "defenses.distillation",
    "FastLoaderPlugin": "benchmarks.loader",
    "FrozenPlugin": "plugins.frozen",
    "GPMPlugin": "plugins.gpm",
    "IGRLoss": "defenses.igr",
    "IGRPlugin": "defenses.igr",
    "IGRStrategy": "defenses.igr",
    "MUCMASPlugin": "plugins.muc_mas",
    "OGDPlugin": "plugins.ogd",
    "OWMPlugin": "plugins.owm",
    "PerTask": "models.per_task",
    "ProjectionPlugin": "plugins.projection",
    "ProjectionWarning": "errors",
    "RepairedSIPlugin": "plugins.synaptic_intelligence",
    "SGPPlugin": "plugins.sgp",
    "SpaceDecouplingPlugin": "plugins.space_decoupling",
    "TRGPPlugin": "plugins.trgp",
    "WandBLogger": "harness.wandb_logger",
    "load_checkpoint": "checkpoint",
    "per_task_first_layer": "models.per_task",
    "register_layer": "core.layers",
    "save_checkpoint": "checkpoint",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from avalanche_dgp.benchmarks.loader import FastLoaderPlugin as FastLoaderPlugin
    from avalanche_dgp.checkpoint import load_checkpoint as load_checkpoint
    from avalanche_dgp.checkpoint import save_checkpoint as save_checkpoint
    from avalanche_dgp.core.layers import register_layer as register_layer
    from avalanche_dgp.defenses.adversarial_training import (
        AdversarialTrainingPlugin as AdversarialTrainingPlugin,
    )
    from avalanche_dgp.defenses.distillation import DistillationPlugin as DistillationPlugin
    from avalanche_dgp.defenses.igr import IGRLoss as IGRLoss
    from avalanche_dgp.defenses.igr import IGRPlugin as IGRPlugin
    from avalanche_dgp.defenses.igr import IGRStrategy as IGRStrategy
    from avalanche_dgp.errors import DGPError as DGPError
    from avalanche_dgp.errors import ProjectionWarning as ProjectionWarning
    from avalanche_dgp.harness.wandb_logger import WandBLogger as WandBLogger
    from avalanche_dgp.models.per_task import PerTask as PerTask
    from avalanche_dgp.models.per_task import per_task_first_layer as per_task_first_layer
    from avalanche_dgp.plugins.adam_nscl import AdamNSCLPlugin as AdamNSCLPlugin
    from avalanche_dgp.plugins.adns import AdNSPlugin as AdNSPlugin
    from avalanche_dgp.plugins.dense_gradients import DenseGradientsPlugin as DenseGradientsPlugin
    from avalanche_dgp.plugins.dgp import DGPPlugin as DGPPlugin
    from avalanche_dgp.plugins.frozen import FrozenPlugin as FrozenPlugin
    from avalanche_dgp.plugins.gpm import GPMPlugin as GPMPlugin
    from avalanche_dgp.plugins.muc_mas import MUCMASPlugin as MUCMASPlugin
    from avalanche_dgp.plugins.ogd import OGDPlugin as OGDPlugin
    from avalanche_dgp.plugins.owm import OWMPlugin as OWMPlugin
    from avalanche_dgp.plugins.projection import ProjectionPlugin as ProjectionPlugin
    from avalanche_dgp.plugins.sgp import SGPPlugin as SGPPlugin
    from avalanche_dgp.plugins.space_decoupling import (
        SpaceDecouplingPlugin as SpaceDecouplingPlugin,
    )
    from avalanche_dgp.plugins.synaptic_intelligence import RepairedSIPlugin as RepairedSIPlugin
    from avalanche_dgp.plugins.trgp import TRGPPlugin as TRGPPlugin
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted([*globals(), *_HOMES])
