"""Tests work with components, and the runtime with loaded nodes. These go between the two."""

from streamflow.model.loaded import LoadedNode


def build(kind, setup, *arguments):
    component = kind(setup, *arguments)
    component.loaded = LoadedNode(component, setup)
    return component


def components_of(nodes):
    for node in nodes.values():
        node.component.loaded = node
    return {name: node.component for name, node in nodes.items()}


def nodes_of(components):
    return {name: component.loaded for name, component in components.items()}
