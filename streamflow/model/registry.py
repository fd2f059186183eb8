"""Finding a model by the name that a topology gives."""

from importlib.metadata import EntryPoint, entry_points

from ..errors import TopologyError, suggest
from .task import Model

_GROUP = "streamflow.models"


def find_model(name: str) -> Model:
    """Loads a model by its installed name, or by `module:attribute` if it is only importable."""
    installed = {entry.name: entry for entry in entry_points(group=_GROUP)}
    if name not in installed and ":" not in name:
        raise TopologyError(f"No model named {name!r} is installed. {suggest(name, installed)}")
    try:
        entry = installed.get(name, EntryPoint(name, name, _GROUP))
        model = entry.load()
    except (ImportError, AttributeError, ValueError) as error:
        raise TopologyError(f"Cannot import the model {name!r}: {error}") from error
    if not isinstance(model, Model):
        raise TopologyError(f"{name!r} is a {type(model).__name__}, not a streamflow Model.")
    return model
