"""What converting a network does to each of its layers. Making the plan does not modify the network."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

from pyccr.memory.hooked_weights import list_hooked_weights
from pyccr.memory.styles import Modulation, Replacement
from pyccr.memory.targets import (
    CONVOLUTIONS,
    StyleTarget,
    UnsupportedLayerError,
    create_modulation_targets,
    list_tensor_owners,
)

Patterns = str | Iterable[str] | None


def join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def match_paths(argument: str, patterns: Patterns, paths: Collection[str], others: Collection[str] = ()) -> set[str]:
    """Return the paths that the patterns name, directly or through an enclosing block.

    A pattern that matches none of `paths` must match one of `others`.
    """
    if patterns is not None and not isinstance(patterns, Iterable):
        raise TypeError(f"{argument} must be a layer name or a list of them, got {type(patterns).__name__}")
    result: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns or ():
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} must hold layer names, got {pattern!r}")
        matches = _match_pattern(pattern, paths) or _match_pattern(pattern, others)
        if not matches:
            raise ValueError(f"{argument}: {pattern!r} matches none of the layers {', '.join(map(repr, paths))}")
        result |= matches
    return result


def _match_pattern(pattern: str, paths: Collection[str]) -> set[str]:
    literal_matches = {path for path in paths if f"{path}.".startswith(f"{pattern}.")}
    return literal_matches or {path for path in paths if fnmatchcase(f"{path}.", f"{pattern}.*")}


class TensorReference(NamedTuple):
    """The location of a tensor of the source, before the conversion and after it."""

    layer_path: str
    module: nn.Module
    name: str

    def get_tensor(self) -> Any:
        module, name = self.module, self.name
        return module._parameters.get(name, module._buffers.get(name, vars(module).get(name)))


class StylePart(NamedTuple):
    """One trained tensor that every task has."""

    layer_path: str
    target: StyleTarget
    part_name: str  # scale, shift, bias or full

    def get_source(self) -> Tensor:
        return TensorReference(self.layer_path, self.target.module, self.target.style.name).get_tensor()

    def get_shape(self) -> tuple[int, ...]:
        return tuple(self.target.style.get_part_shape(self.get_source()))

    def create_initial_value(self) -> Tensor:
        style = self.target.style
        return style.create_initial_parts(self.get_source())[style.part_names.index(self.part_name)]

    def is_matrix(self) -> bool:
        return isinstance(self.target.style, Modulation) and self.target.style.style_ndim == 2


def _list_tensor_attributes(module: nn.Module) -> list[str]:
    """Return the plain tensor attributes, except weights that a hook derives from parameters such as `weight_orig`."""
    return [
        name
        for name, value in vars(module).items()
        if type(value) is Tensor
        and not value.requires_grad
        and not any(parameter_name.startswith(f"{name}_") for parameter_name in module._parameters)
    ]


def _has_tensors(module: nn.Module) -> bool:
    return bool(module._parameters or module._buffers or _list_tensor_attributes(module))


def find_layers(net: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that store tensors, by path. Parametrizations count as part of their layer."""
    parametrizations = {owner for module in net.modules() for owner in list_tensor_owners(module)[1:]}
    return {
        path: module
        for path, module in net.named_modules()
        if module not in parametrizations and any(map(_has_tensors, list_tensor_owners(module)))
    }


def find_parameters(net: nn.Module) -> dict[str, TensorReference]:
    """Return every parameter by its `state_dict` key."""
    paths = {module: path for path, module in net.named_modules()}
    return {
        join_path(paths[owner], name): TensorReference(path, owner, name)
        for path, layer in find_layers(net).items()
        for owner in list_tensor_owners(layer)
        for name, parameter in owner._parameters.items()
        if parameter is not None
    }


def create_plan(
    net: nn.Module, include: Patterns, exclude: Patterns, full: Patterns, normalize: bool
) -> "ConversionPlan":
    layers, parameters = find_layers(net), find_parameters(net)
    included = set(layers) if include is None else match_paths("include", include, layers)
    excluded = match_paths("exclude", exclude, layers)
    float_keys = [key for key, reference in parameters.items() if reference.get_tensor().is_floating_point()]
    replaced = match_paths("full", full, layers, float_keys)
    layers_with_parameters = {reference.layer_path for reference in parameters.values()}
    modulated, skipped = [], {}
    for path, layer in layers.items():
        if path in replaced or path not in layers_with_parameters:
            continue
        if path in excluded or path not in included:
            skipped[path] = "excluded" if path in excluded else "not included"
            continue
        try:
            create_modulation_targets(layer, normalize)
            modulated.append(path)
        except UnsupportedLayerError as reason:
            skipped[path] = str(reason)
    full_paths = [path for path in (*layers, *parameters) if path in replaced]
    full_paths = [path for path in full_paths if path in layers_with_parameters or path in parameters]
    if not modulated and not full_paths:
        reasons = "; ".join(f"{path!r}: {reason}" for path, reason in skipped.items()) or "it has no parameters"
        raise ValueError(f"no layer of this {type(net).__name__} can be converted ({reasons})")
    return ConversionPlan(net, {"modulated": modulated, "full": full_paths, "skipped": skipped, "normalize": normalize})


def _may_be_state(reference: TensorReference) -> bool:
    """Some spectral norms store their vectors as parameters, and `max_norm` rewrites an embedding."""
    parameter = reference.get_tensor()
    is_vector = parameter.numel() == max(parameter.shape, default=1) and reference.name not in ("weight", "bias")
    return is_vector or bool(getattr(reference.module, "max_norm", None))


class ConversionPlan:
    """The tensors of the source and of a task, by their keys in the converted network's `state_dict`.

    `settings` is stored in files: the `modulated` layers, the `full` layers and parameters, the `skipped` layers with
    their reasons, and `normalize`.
    """

    def __init__(self, net: nn.Module, settings: dict[str, Any]) -> None:
        self.settings, self.layers = settings, find_layers(net)
        self.weights = find_parameters(net)
        self.targets: dict[str, list[StyleTarget]] = {}  # by layer path
        self.parts: dict[str, StylePart] = {}
        self.state: dict[str, TensorReference] = {}  # what a forward may change, so each task has its own copy
        self.attribute_keys: list[str] = []  # the state that was stored in plain attributes
        self.hooked_weights: list[TensorReference] = []
        self.modules: dict[str, nn.Module] = {}  # the layers, and their parametrizations that store tensors
        paths = {module: path for path, module in net.named_modules()}
        for path, layer in self.layers.items():
            weights = {key: reference for key, reference in self.weights.items() if reference.layer_path == path}
            if targets := self._create_targets(path, weights):
                self.targets[path] = targets
            for target in targets:
                owner_path, style = paths[target.module], target.style
                style.key = join_path(owner_path, style.name)
                reference = weights.pop(style.key)
                style.may_be_state = isinstance(style, Replacement) and _may_be_state(reference)
                for name in style.part_names:
                    self.parts[join_path(owner_path, style.get_parameter_name(name))] = StylePart(path, target, name)
            self.state |= {key: reference for key, reference in weights.items() if _may_be_state(reference)}
            for owner in [layer, *filter(_has_tensors, list_tensor_owners(layer)[1:])]:
                self.modules[paths[owner]], attributes = owner, _list_tensor_attributes(owner)
                self.attribute_keys += [join_path(paths[owner], name) for name in attributes]
                self.hooked_weights += [TensorReference(path, owner, name) for name in list_hooked_weights(owner)]
                for name in (*owner._buffers, *attributes):
                    self.state[join_path(paths[owner], name)] = TensorReference(path, owner, name)
        self.source = self.weights | self.state
        self.matrix_keys = [key for key, part in self.parts.items() if part.is_matrix()]

    def _create_targets(self, path: str, weights: dict[str, TensorReference]) -> list[StyleTarget]:
        full_paths = self.settings["full"]
        replaced = [
            (reference.module, reference.name)
            for key, reference in weights.items()
            if (path in full_paths or key in full_paths) and reference.get_tensor().is_floating_point()
        ]
        is_modulated = path in self.settings["modulated"]
        targets = create_modulation_targets(self.layers[path], self.settings["normalize"]) if is_modulated else []
        targets = [target for target in targets if (target.module, target.style.name) not in replaced]
        return targets + [StyleTarget(module, Replacement(name)) for module, name in replaced]

    def locate_tensor(self, key: str) -> tuple[Any, str]:
        """Return the module that stores the tensor `key` of the source or of a task, and its name there."""
        path, _, name = key.rpartition(".")
        return self.modules[path], name

    def get_filters(self, path: str) -> Tensor:
        """Return the source's weight in a modulated layer."""
        module, style = self.targets[path][0]
        assert isinstance(style, Modulation)
        return style.get_filters(TensorReference(path, module, style.name).get_tensor())

    def get_output_channels(self, path: str) -> tuple[int, int]:
        """Return the number of a modulated layer's output channels, and their dim."""
        layer, weight = self.layers[path], self.get_filters(path)
        return layer.out_channels if isinstance(layer, CONVOLUTIONS) else len(weight), 1 - weight.ndim

    def select_class_layer(self, requested: str | None) -> str:
        """Return the layer that gets a bias for each class: by default the first linear one, or else the first."""
        candidates = [path for path, targets in self.targets.items() if isinstance(targets[0].style, Modulation)]
        if not candidates or (requested is not None and requested not in candidates):
            raise ValueError(f"class_layer must be one of the modulated layers {candidates}, got {requested!r}")
        linear = [path for path in candidates if self.get_output_channels(path)[1] == -1]
        return (linear or candidates)[0] if requested is None else requested
