"""Gives the simulated GPU to every Python process that imports torch, child processes too."""

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

SUPPORT = Path(__file__).parents[2]


def import_package() -> None:
    """Without putting the tests' other helpers on the script's path."""
    if "simulated_gpu" not in sys.modules:
        spec = PathFinder.find_spec("simulated_gpu", [str(SUPPORT)])
        sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


class TorchFinder:
    def find_spec(self, name, path=None, target=None):
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec is None:
            return None
        import_torch = spec.loader.exec_module

        def import_torch_with_device(module):
            import_package()
            import_module("simulated_gpu.library")  # before torch asks for its CUDA hooks
            import_torch(module)
            import_module("simulated_gpu.torch_cuda").install()

        spec.loader.exec_module = import_torch_with_device
        return spec


sys.meta_path.insert(0, TorchFinder())
