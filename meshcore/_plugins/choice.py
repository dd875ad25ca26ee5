"""`Choice`: the backend and options that the user requested for a group, normalized."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from meshcore._layout.shapes import dimension_index
from meshcore._plugins import catalog
from meshcore._util.settings import as_timeout
from meshcore.backend import Backend, CompositeBackend, Options
from meshcore.errors import MeshError

#: A name, an `Options`, one of torch's own options objects, or a name paired with either.
BackendArgument = Any


@dataclass(frozen=True)
class Choice:
    """A backend's name, or None to let meshcore choose, and options with their timeout set."""

    name: str | None
    options: Options
    #: For a dimension that was overridden as "fake", the choice that it would otherwise have.
    real: "Choice | None" = None

    @property
    def timeout(self) -> timedelta:
        return as_timeout(self.options.timeout)

    def timed(self, timeout: timedelta) -> "Choice":
        return Choice(self.name, dataclasses.replace(self.options, timeout=timeout), self.real)

    def overridden(self, argument: BackendArgument) -> "Choice":
        """Apply a `backend` argument. Whatever the argument does not set is inherited."""
        if argument is None:
            return self
        name, options = read_backend_argument(argument)
        timeout = self.timeout if options.timeout is None else as_timeout(options.timeout)
        if name is None:
            inherited = dataclasses.replace(self.options, share=options.share)
            return Choice(self.name, inherited).timed(timeout)
        return Choice(None if name == "auto" else name, options).timed(timeout)

    def for_dimension(self, argument: BackendArgument) -> "Choice":
        """Like `overridden`, for one dimension. A dimension may be fake, but a mesh may not."""
        choice = self.overridden(argument)
        return Choice("fake", choice.options, self) if choice.name == "fake" else choice

    def options_for(self, backend: Backend) -> Options:
        """The options as an instance of the backend's own class."""
        if isinstance(self.options, backend.options_class):
            return self.options
        return backend.options_class(timeout=self.options.timeout, share=self.options.share)


def start_backend(backend: Backend, choice: Choice, device_type: str) -> None:
    """Start `backend`, and if it is composite, the backends that `choice` names for its parts."""
    backend.start()
    if isinstance(backend, CompositeBackend):
        for part in backend.named_parts(choice.options_for(backend), device_type):
            name = catalog.name_on(read_backend_argument(part)[0], device_type)
            if name and name != "auto":
                catalog.get_backend(name).start()


def describe_options(options: Options) -> str:
    """The options that differ from the defaults. Equal options give the same text."""
    values = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    values["timeout"] = f"{as_timeout(options.timeout).total_seconds():g}"
    defaults = {field.name: field.default for field in dataclasses.fields(options)}
    return ", ".join(f"{name}={value}" for name, value in values.items() if value != defaults[name])


def merge(choices: Iterable[Choice], default: Choice) -> Choice:
    """The choice for a flattened group: the dimensions' common one, or else `default`.

    It gets the longest of their timeouts. Fake dimensions are ignored, unless all are fake: then
    their `real` choices are used.
    """
    choices = list(choices)
    choices = [c for c in choices if not c.real] or [c.real for c in choices if c.real]
    longest = max(choice.timeout for choice in choices)
    distinct = {choice.timed(longest) for choice in choices}
    return distinct.pop() if len(distinct) == 1 else default.timed(longest)


def per_dimension(
    default: Choice, overrides: object, names: Sequence[str] | None, ndim: int
) -> list[Choice]:
    """Each dimension's choice, given a `backend_override` argument."""
    if overrides is None:
        return [default] * ndim
    if (
        isinstance(overrides, tuple)
        and len(overrides) == ndim
        and all(isinstance(entry, tuple) for entry in overrides)
    ):  # torch's class takes one (name, options) pair for each dimension.
        overrides = dict(enumerate(overrides))
    if not isinstance(overrides, Mapping):
        raise MeshError(
            "backend_override must map dimensions to backends, such as {'dp': 'gloo'}, "
            f"got {overrides!r}."
        )
    by_index: dict[int, BackendArgument] = {}
    for dim, argument in overrides.items():
        index = dimension_index(dim, names, ndim)
        if index in by_index:
            raise MeshError(f"backend_override gives dimension {dim!r} twice. Keep one entry.")
        by_index[index] = argument
    return [default.for_dimension(by_index.get(index)) for index in range(ndim)]


def read_backend_argument(argument: BackendArgument) -> tuple[str | None, Options]:
    if isinstance(argument, tuple | list) and len(argument) == 2:
        name, given = argument
    elif isinstance(argument, str):
        name, given = argument, None
    else:
        name, given = None, argument
    if name is not None:
        name = catalog.as_backend_name(name)
        if by_device := catalog.names_by_device(name):
            return _read_for_devices(by_device, given)
    options = _as_options(given)
    installed = catalog.installed_backends()
    if type(options) is Options:
        named = [backend for backend in installed if backend.name == name]
        if named:
            options = Choice(name, options).options_for(named[0])
        return name, options
    owners = [
        backend.name
        for kind in type(options).__mro__  # The closest class first.
        for backend in installed
        if kind is not Options and backend.options_class is kind
    ]
    # A name that is not installed is reported later, when the ranks compare their backends.
    if name in owners or (name and all(backend.name != name for backend in installed)):
        return name, options
    if name is None and owners:
        return owners[0], options
    owner = repr(owners[0]) if owners else "no installed backend"
    raise MeshError(
        f"{type(options).__name__} belongs to {owner}, so it cannot configure "
        f"{repr(name) if name else 'a group'}. Pass the backend's own options, or meshcore.Options."
    )


def _read_for_devices(names: dict[str, str], given: object) -> tuple[str, Options]:
    """Read a name such as "cpu:gloo,cuda:nccl". The options go to the accelerator's backend."""
    main = max(names, key=lambda kind: kind != "cpu")
    name = ",".join(f"{kind}:{names[kind]}" for kind in sorted(names))
    return name, read_backend_argument((names[main], given))[1]


def _as_options(given: object) -> Options:
    if given is None:
        return Options()
    if isinstance(given, Options):
        try:
            hash(given)
        except TypeError as error:
            raise MeshError(f"Options must be hashable, but {given!r} has an {error}.") from None
        return given
    for backend in catalog.installed_backends():
        if (options := backend.options_from_native(given)) is not None:
            return options
    raise MeshError(
        "A backend must be given as a name, an Options, (name, Options), or torch's options "
        f"object for an installed plugin, got {given!r}."
    )
