"""Loads plugins, and records their backends and launchers. A broken plugin affects no other."""

import importlib
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import importlib_metadata
import pluggy

from meshcore._plugins import hooks
from meshcore._util.formatting import format_error
from meshcore._util.signals import reraise_from_signal_handler
from meshcore.backend import CONTRACT_VERSION, Backend, CompositeBackend, Options
from meshcore.errors import MeshError

CORE_DISTRIBUTION = "torch-meshcore"
_ENTRY_POINT_GROUP = "meshcore.plugins"
_WORLD_HOOKS_GROUP = "meshcore.world_hooks"
_BUILT_IN_PLUGIN = "meshcore._comm.builtin_backends"


@dataclass(frozen=True)
class Offer:
    """A plugin's backend. If it could not be loaded, `backend` is None and `problem` says why."""

    name: str
    distribution: str
    backend: Backend | None = None
    problem: str | None = None


class Registry:
    def __init__(self) -> None:
        self.offers: list[Offer] = []
        self.launchers: list[Any] = []
        #: Entry points of functions that are called before the default world is made.
        self.world_hooks: list[importlib_metadata.EntryPoint] = []
        self._manager = pluggy.PluginManager(hooks.PROJECT)
        self._manager.add_hookspecs(hooks)

    def discover(self) -> None:
        self._load("core", CORE_DISTRIBUTION, partial(importlib.import_module, _BUILT_IN_PLUGIN))
        entries = importlib_metadata.entry_points()
        self.world_hooks = [entry for entry in entries if entry.group == _WORLD_HOOKS_GROUP]
        found = [
            (entry.dist.name if entry.dist else entry.module, entry)
            for entry in entries
            if entry.group == _ENTRY_POINT_GROUP
        ]
        # If two plugins use one name, every rank must pick the same one, whatever the disk's order.
        found.sort(key=lambda pair: (not pair[0].startswith(CORE_DISTRIBUTION), pair[0]))
        for distribution, entry in found:
            self._load(entry.name, distribution, entry.load)

    def _load(self, name: str, distribution: str, load: Callable[[], object]) -> None:
        try:
            self.add(load(), distribution)
        except (Exception, SystemExit) as error:
            reraise_from_signal_handler(error)
            problem = f"its plugin failed to load ({format_error(error)}). Reinstall {distribution}"
            self.offers.append(Offer(name.lower(), distribution, problem=problem))

    def add(self, plugin: object, distribution: str) -> None:
        if self._manager.is_registered(plugin):
            return
        try:
            self._manager.register(plugin, name=f"{distribution}-{id(plugin)}")
            self._manager.check_pending()
            if not self._manager.get_hookcallers(plugin):
                raise MeshError("it has no function marked @meshcore.hookimpl")
            offers = [
                self._offer(b, distribution) for b in self._call_hook(plugin, "meshcore_backends")
            ]
            launchers = self._call_hook(plugin, "meshcore_launchers")
        except BaseException:
            if self._manager.is_registered(plugin):
                self._manager.unregister(plugin)
            raise
        for offer in offers:
            self.offers.append(self._check_name_is_free(offer))
        self.launchers += launchers
        self._extend_composites()

    def _extend_composites(self) -> None:
        backends = [offer.backend for offer in self.offers if offer.backend]
        types = [kind for b in backends if "meta" not in b.device_types for kind in b.device_types]
        for backend in backends:
            if isinstance(backend, CompositeBackend):
                backend.device_types = tuple(dict.fromkeys([*backend.device_types, *types]))
                added = [kind for kind in backend.device_types if kind != "cpu"]
                backend.named_only_device_types = (*{*backend.named_only_device_types, *added},)

    def _call_hook(self, plugin: object, hook: str) -> list[Any]:
        others = [other for other in self._manager.get_plugins() if other is not plugin]
        answers = self._manager.subset_hook_caller(hook, others)()
        return [item for answer in answers for item in answer]

    @staticmethod
    def _offer(backend: object, distribution: str) -> Offer:
        if not isinstance(backend, Backend):
            raise MeshError(f"meshcore_backends() must return Backend instances, got {backend!r}")
        name = getattr(backend, "name", None)
        if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise MeshError(
                f"{type(backend).__name__}.name must be lower-case letters, digits and "
                f"underscores, got {name!r}"
            )
        if problem := _contract_problem(backend):
            return Offer(name, distribution, problem=problem)
        return Offer(name, distribution, backend)

    def _check_name_is_free(self, offer: Offer) -> Offer:
        for holder in self.offers:
            if holder.backend and offer.backend and holder.name == offer.name:
                problem = (
                    f"{offer.distribution} claims the name {offer.name!r}, which "
                    f"{holder.distribution} already has. Uninstall one of the two"
                )
                return Offer(offer.name, offer.distribution, problem=problem)
        return offer


def _contract_problem(backend: Backend) -> str | None:
    if backend.contract_version != CONTRACT_VERSION:
        return (
            f"it was written for contract version {backend.contract_version}, and this meshcore "
            f"has version {CONTRACT_VERSION}. Upgrade the older of the two"
        )
    types = getattr(backend, "device_types", None)
    if not isinstance(types, tuple | list | set | frozenset) or not types:
        return f"its device_types must be a tuple such as ('cpu',), got {types!r}"
    if not isinstance(backend.priority, int | float):
        return f"its priority must be a number, got {backend.priority!r}"
    if not (isinstance(backend.options_class, type) and issubclass(backend.options_class, Options)):
        return f"its options_class must derive from Options, got {backend.options_class!r}"
    return None


_lock = threading.RLock()
_registry: Registry | None = None


def registry() -> Registry:
    """The process's registry. Plugins are imported on the first call."""
    global _registry
    with _lock:
        if _registry is None:
            _registry = Registry()  # Set first: a plugin may call back while it is imported.
            try:
                _registry.discover()
            except BaseException:
                _registry = None  # A signal may have interrupted it. The next call starts again.
                raise
        return _registry


def register_plugin(module: object) -> None:
    """Add a module, or any object, with `@meshcore.hookimpl` functions. Repeating it is harmless.

    Every rank must register the same plugins before it makes a mesh.
    """
    name = getattr(module, "__name__", type(module).__name__)
    with _lock:
        try:
            registry().add(module, name)
        except (MeshError, pluggy.PluginValidationError) as error:
            raise MeshError(f"{name} is not a valid plugin: {error}.") from None
