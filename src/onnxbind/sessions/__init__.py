"""Running a model on a backend, with its signature enforced."""

import lazy_loader

__all__ = [
    "Engine",
    "EngineSettings",
    "InferenceSession",
    "Plan",
    "Profile",
    "Resident",
    "Session",
    "Stop",
    "StoredModel",
    "Stream",
]

__getattr__, _, _ = lazy_loader.attach_stub(__name__, __file__)
__dir__ = __all__.copy
