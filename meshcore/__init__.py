"""Device meshes for PyTorch, and the communicators under them.

`__init__.pyi` lists the public names. Each is imported on first use, so that `import meshcore`
loads neither torch nor a plugin, and changes nothing in the process.
"""

__version__ = "0.1.0+src"


def __getattr__(name: str) -> object:
    """The list of names is itself read only on first use."""
    import lazy_loader

    find, _, names = lazy_loader.attach_stub(__name__, __file__)
    modules = {"elastic", "errors", "testing"}
    globals().update(__getattr__=find, __all__=sorted(set(names) - modules))
    return globals()[name] if name == "__all__" else find(name)


def __dir__() -> list[str]:
    import meshcore

    return sorted({*meshcore.__all__, *globals()})
