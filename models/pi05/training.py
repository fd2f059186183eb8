"""The training config that openpi's PyTorch trainer leaves in a checkpoint's metadata.pt."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

from streamflow import CheckpointError

METADATA = "metadata.pt"


class Foreign:
    """Stands for an object of openpi, flax or tyro, and keeps only its constructor's arguments."""

    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        pass

    def __setitem__(self, key: object, value: object) -> None:
        pass


class _InertUnpickler(pickle.Unpickler):
    """Imports and runs nothing that the file names.

    `torch.load` would either do that, or refuse the file.
    """

    def find_class(self, module: str, name: str) -> type[Foreign]:
        return Foreign

    def persistent_load(self, pid: object) -> Foreign:
        return Foreign()


def read_training(folder: Path) -> dict[str, Any]:
    """Returns openpi's `TrainConfig` as nested dicts, with `model` and `data` among its keys.

    The result is empty if the checkpoint has no training config.
    """
    path = folder / METADATA
    if not path.is_file():
        return {}
    try:
        with zipfile.ZipFile(path) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as file:
                config = _InertUnpickler(file).load()["config"]
        return {**config, "model": dict(config["model"]), "data": dict(config["data"])}
    except Exception as error:  # a damaged pickle can raise anything
        raise CheckpointError(
            f"Cannot read openpi's training config from {path}: {error!r}"
        ) from None
