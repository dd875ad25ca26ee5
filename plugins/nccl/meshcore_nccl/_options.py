"""`NcclOptions`."""

from dataclasses import dataclass, fields

from meshcore import MeshError, Options


@dataclass(frozen=True, kw_only=True)
class NcclOptions(Options):
    """Fields from `blocking` on are those of NCCL's `ncclConfig_t`. None takes the default."""

    high_priority_stream: bool = False
    #: Whether a mesh's groups are split from the world's communicator, instead of connecting anew.
    split: bool = False
    #: Whether each pair of ranks connects separately, at its first message. Pairs then do not wait
    #: for one another, which pipelines need.
    lazy: bool = False

    blocking: bool | None = None
    split_share: bool | None = None
    collnet_enable: bool | None = None
    min_ctas: int | None = None
    max_ctas: int | None = None
    nvls_ctas: int | None = None
    cta_policy: int | None = None
    cga_cluster_size: int | None = None
    traffic_class: int | None = None
    max_p2p_peers: int | None = None
    nvls_host_mode: int | None = None
    net_name: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, kind in (_SWITCHES | CONFIG_TYPES).items():
            value = getattr(self, name)
            if value is None and name in CONFIG_TYPES:
                continue
            if hasattr(value, "item"):  # NumPy's scalars.
                value = value.item()
                object.__setattr__(self, name, value)
            is_config_flag = kind is bool and name in CONFIG_TYPES and value in (0, 1)
            has_type = is_config_flag or type(value) is kind
            if not has_type or (kind is int and not 0 <= value < 2**31):
                raise MeshError(f"{name} must be {_WANTED[kind]}, got {value!r}.")
        if self.lazy and self.split:
            raise MeshError("A split connects eagerly. Leave out either lazy or split.")
        if None not in (self.min_ctas, self.max_ctas) and self.min_ctas > self.max_ctas:  # type: ignore[operator]
            raise MeshError(
                f"min_ctas must not exceed max_ctas, got {self.min_ctas} and {self.max_ctas}."
            )


_SWITCHES: dict[str, type] = dict.fromkeys(("high_priority_stream", "split", "lazy"), bool)
_WANTED = {bool: "True or False", int: "a whole number, 0 or more", str: "a string"}
#: The type of each field of `ncclConfig_t`.
CONFIG_TYPES: dict[str, type] = {
    field.name: field.type.__args__[0]  # type: ignore[union-attr]
    for field in fields(NcclOptions)
    if field.default is None and field.name != "timeout"
}
